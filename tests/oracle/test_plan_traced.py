"""A traced module is planned like any other model."""

import torch

import gpumodel as gm
from gpumodel.tracing import trace


def test_a_traced_model_s_plan_gives_the_same_time_in_estimate():
    model = trace(torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.Linear(2048, 10)), torch.zeros(4, 512))
    plans = gm.plan(model, gpu="2x4090", search="finetune,kernels")
    assert {plan.settings["finetune"] for plan in plans} == {"full"}
    assert gm.estimate(**plans[0].settings).step_time_s == plans[0].step_time_s
