"""Made-up configs and logs for the tests of jobs."""

import yaml

AXOLOTL = """\
base_model: meta-llama/Meta-Llama-3-8B
adapter: qlora
load_in_4bit: true
lora_r: 32
lora_target_linear: true
sequence_len: 2048
sample_packing: true
micro_batch_size: 1
gradient_accumulation_steps: 8
optimizer: paged_adamw_8bit
gradient_checkpointing: true
learning_rate: 2e-4
wandb_project:
"""
FULL = "base_model: Qwen/Qwen3-8B\nsequence_len: 1024\nmicro_batch_size: 1\ngradient_checkpointing: true\n"
LLAMA_FACTORY = "model_name_or_path: Qwen/Qwen3-8B\nstage: sft\nbf16: true\nper_device_train_batch_size: 2\n"
TRL = "model_name_or_path: gpt2\ndataset_name: mine\n"
SWIFT = "swift sft --model Qwen/Qwen3-8B --dataset mine#500 --max_length 1024"
TRAINER = '{"per_device_train_batch_size": 4, "bf16": true}\n'
ACCELERATE = "distributed_type: MULTI_GPU\nmixed_precision: bf16\nnum_machines: 2\nnum_processes: 8\n"
DEEPSPEED = """{"train_micro_batch_size_per_gpu": "auto", "bf16": {"enabled": "auto"},
"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": true}}}"""

CHANGES = [  # those that advice and plans try
    {"finetune": "lora"},
    {"strategy": "zero1"},
    {"loss": "fused"},
    {"strategy": "zero2", "offload": "optimizer"},
    {"checkpointing": "none"},
    {"finetune": "qlora"},
    {"strategy": "fsdp"},
    {"optimizer": "adamw8bit"},
    {"kernels": "fused"},
    {"strategy": "fsdp", "offload": "both"},
    {"checkpointing": "offloaded"},
    {"strategy": "fsdp", "reshard": False},
    {"micro_batch": 2, "grad_accum": 3},
    {"strategy": "ddp", "offload": "none"},
    {"precision": "bf16"},
    {"kernels": "compiled"},
    {"checkpointing": "full"},
    {"seq_len": 256},
]


def edited(config, edits):
    """A YAML config with printed edits typed into it. A section's other keys stay."""

    def merged(old, new):
        both = isinstance(old, dict) and isinstance(new, dict)
        return old | {key: merged(old.get(key), value) for key, value in new.items()} if both else new

    return merged(yaml.safe_load(config), yaml.safe_load("\n".join(edits)) or {})


def bar(step, total, elapsed_s, rate):
    minutes, seconds = divmod(int(elapsed_s), 60)
    clock = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes:02}:{seconds:02}"
    return f"\r{100 * step // total:3}%|██▌   | {step}/{total} [{clock}<10:00, {rate}]"


def trainer_log(step_s, steps=100, tokens_per_step=None):
    """A slow first step, then steady ones, with an evaluation of two minutes in the middle."""
    parts, elapsed_s = ["Loading checkpoint shards:" + bar(4, 4, 9000, "2250.00s/it")[1:] + "\n"], 90
    for step in range(1, steps + 1):
        elapsed_s += step_s
        parts.append(bar(step, 500, elapsed_s, f"{step_s:.2f}s/it"))
        if step % 10 == 0:
            tokens = f"'num_tokens': {tokens_per_step * step:.1f}, " if tokens_per_step else ""
            parts.append(f"\n{{'loss': 1.25, 'grad_norm': nan, {tokens}'epoch': {step / 500}}}\n")
        if step == steps // 2:
            parts += [bar(batch, 60, 2 * batch, "2.00s/it") for batch in range(1, 61)]
            elapsed_s += 120
    return "".join(parts) + "\n"


def header(micro_batch, grad_accum, gpus):
    return f"""***** Running training *****
  Instantaneous batch size per device = {micro_batch}
  Total train batch size (w. parallel, distributed & accumulation) = {micro_batch * grad_accum * gpus:,}
  Gradient Accumulation steps = {grad_accum}
"""
