"""The libraries that have the kinds of parallelism which the printed scripts lack, and their keys for them."""

from __future__ import annotations

from collections.abc import Iterator

from gpumodel.analysis.scenario import Scenario
from gpumodel.inputs.runnable import passes_states

Keys = dict[str, str]
"""For each library, what to set in it."""


def cp_tools(scenario: Scenario) -> list[str]:
    """The fine-tuning tools that split this model's samples as they are timed."""
    if not scenario.model.linear_layers:
        return ["axolotl", "ms-swift", "accelerate"]
    return ["axolotl" if passes_states(scenario.training) else "ms-swift"]


def _context_keys(scenario: Scenario, ulysses: bool) -> Keys:
    run, cp, linear = scenario.training, scenario.training.cp, scenario.model.linear_layers
    if run.framework == "unsloth" and not linear:
        kind = "ulysses" if ulysses else "ring"
        return {"Unsloth": f'context_parallel_size={cp} and context_parallel_backend="{kind}", in TRL\'s config'}
    if ulysses:
        keys = {
            "axolotl": f"context_parallel_size: {cp}" + ", with axolotl[fla,ringmaster] 0.21 or later" * bool(linear),
            "ms-swift": f"--sequence_parallel_size {cp}",
            "accelerate": f"ParallelismConfig(sp_size={cp}) with DeepSpeed",
        }
    else:
        keys = {"accelerate": f"ParallelismConfig(cp_size={cp}) with FSDP2"}
    keys = {tool: key for tool, key in keys.items() if tool in cp_tools(scenario)}
    if not (linear and passes_states(run)):
        keys["Megatron"] = f"TransformerConfig(context_parallel_size={cp}" + ', cp_comm_type="a2a"' * ulysses + ")"
    return keys


def _expert_keys(scenario: Scenario) -> Keys:
    ep = scenario.training.ep
    keys = {"axolotl": f"expert_parallel_size: {ep}, with its ExpertParallelPlugin and DeepEP"}
    if scenario.training.finetune == "full":  # it does not divide peft's adapters
        keys["transformers"] = f"DistributedConfig(ep_size={ep})"
    return keys | {"Megatron": f"TransformerConfig(expert_model_parallel_size={ep})"}


def _interleaving_keys(stages: int) -> Keys:
    return {
        "PyTorch": f"ScheduleInterleaved1F1B with {stages} stages on each rank",
        "Megatron": f"TransformerConfig(virtual_pipeline_model_parallel_size={stages})",
    }


def keys_of_other_libraries(scenario: Scenario) -> Iterator[str]:
    """Comment lines, or none if the printed scripts can run the scenario."""
    run, ulysses, kinds = scenario.training, bool(scenario.unchecked_inputs().recipe.ulysses), dict[str, Keys]()
    if run.cp > 1:
        kinds["Ulysses" if ulysses else "Ring attention"] = _context_keys(scenario, ulysses)
    if run.ep > 1:
        kinds["Expert parallelism"] = _expert_keys(scenario)
    if run.virtual_stages > 1:
        kinds["Interleaving"] = _interleaving_keys(run.virtual_stages)
    for kind, keys in kinds.items():
        if run.framework == "megatron" and "Megatron" in keys:
            keys = {"Megatron": keys["Megatron"]}
        elif scenario.dims.replicas % (run.cp * run.ep):  # axolotl gives each of the two its own GPUs
            keys.pop("axolotl", None)
        yield from (f"#   {kind} in {library}: {key}" for library, key in keys.items())
        if not keys:
            yield f"#   {kind}: no library runs it together with the rest of this plan"
    if run.cp > 1 and scenario.seq_len % (multiple := run.cp if ulysses else 2 * run.cp):
        yield f"#   Pad the samples to a multiple of {multiple} tokens"
