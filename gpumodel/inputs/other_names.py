"""What other tools call a setting. Most such names are suggested, not taken: one tool's batch is not another's."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection

from gpumodel.errors import suggestion

_SHORT = {"sequence": "seq", "length": "len", "gradient": "grad", "accumulation": "accum", "parameters": "params"}
_SHORT |= dict.fromkeys(("sec", "second", "seconds"), "s")
_FILLER = {"n", "num", "number", "of", "size", "count", "steps", "per"}

# Names with one meaning, which a table may use in place of ours. Patterns for a name without case or punctuation.
_SYNONYMS = {
    r"maxseq(uence)?length|cutofflen": "seq_len",  # in TRL and LLaMA-Factory; our max_seq_len is the model's limit
    r"gas|gradientaccumulationsteps|accumulategradbatches": "grad_accum",
    r"(random)?(input|prompt)(len|length)|inputtokens|isl|nprompt": "prompt_tokens",
    r"(random)?(output|gen)(len|length|tokens)|osl|maxnewtokens|ngen": "new_tokens",
    r"(max)?concurrency|concurrent(requests|users)": "batch",
    r"precision": "weight_format",
}
# Patterns for a name's words, joined and without fillers. Where several settings follow, each suits another command.
_OTHER_NAMES: dict[str, tuple[str, ...]] = {
    r"(gpu|card)(type|name|model)|card|accelerator": ("gpu", "name"),
    r"(base|hf)model|model(id|path|name(orpath)?)": ("model",),
    r"(nccl|allreduce)?bus(bw|bandwidth)(gbs)?": ("bus_gb_s",),
    r"(network|net|nic|ethernet|infiniband|ib|internode)(speed|bandwidth|bw)?(gbits|gbps)?": ("inter_gbps_per_node",),
    r"interconnect": ("intra_link",),
    r"nproc(node)?|(cards|devices)node": ("gpus_per_node",),
    r"node|nnodes|machines|servers|hosts": ("nodes",),
    r"(device|gpu|local|mini)?(train)?batch(gpu|device)?|m?bsz?": ("micro_batch", "batch"),
    r"(max)?seqs|users|parallel": ("batch",),
    r"ga": ("grad_accum",),
    r"(max)?(context|ctx)(len|window)?|block|(model)?max(model)?len": ("seq_len", "prompt_tokens"),
    r"maxtokens|predict": ("new_tokens",),
    r"(torch|compute)?dtype|amp|bf16|fp16|mixedprecision": ("precision", "weight_format"),
    r"quant(i[sz]ation)?": ("weight_format", "finetune"),
    r"backend|runtime": ("engine",),
    r"(deepspeed|ds)?zero(stage)?|fsdp|ddp|sharding|parallelism": ("strategy",),
    r"tensor(model)?parallel(ism)?(degree)?": ("tp",),
    r"pipeline(model)?parallel(ism)?(degree)?": ("pp",),
    r"(context|seq)parallel(ism)?(degree)?|cp|sp|ulysses": ("cp",),
    r"expert(model)?parallel(ism)?(degree)?|ep": ("ep",),
    r"virtualpipeline(model)?(parallel)?|vpp?|interleav(ed?|ing)": ("virtual_stages",),
    r"lorar": ("lora_rank",),
    r"(lora)?targetmodules": ("lora_targets",),
    r"(use)?(q?lora|peft)|adapter|finetuningtype|loadin4bit": ("finetune",),
    r"(use)?(flash)?attn(implementation)?": ("attention",),
    r"(activation)?recompute|gc": ("checkpointing",),
    r"(torch)?compiled?|(use)?liger(kernel)?": ("kernels",),
    r"optim": ("optimizer",),
    r"(gpu)?(vram|memory)(gi?b)?": ("memory_gib",),
    r"price": ("card_price_usd",),
}
# Totals, which no one setting replaces.
_PRODUCTS: dict[str, tuple[str, ...]] = {
    r"(total)?(n?gpus?|cards|devices|ranks|processes)(total)?|world": ("gpus_per_node", "nodes"),
    r"tokens(gpu|device|(micro)?batch)": ("micro_batch", "seq_len"),
    r"(global|effective|total)(train)?batch(tokens)?|trainbatch": ("micro_batch", "grad_accum"),
}


def words_of(name: str) -> list[str]:
    """The words of 'gradientAccumulation', 'Sequence length' or '--seq-len', as our settings shorten them."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name[:200]))
    return [_SHORT.get(word, word) for word in re.findall(r"[^\W_]+", spaced.casefold())]


def main_words(name: str) -> list[str]:
    """Without fillers, and without a unit in brackets."""
    return [word for word in words_of(re.split(r"[(\[]", name)[0]) if word not in _FILLER]


def _look_up(table: dict[str, tuple[str, ...]], name: str) -> tuple[str, ...]:
    joined = "".join(main_words(name))
    return next((settings for pattern, settings in table.items() if re.fullmatch(pattern, joined)), ())


def synonym(name: str) -> str | None:
    """The setting that `name` surely is."""
    joined = re.sub(r"[\W_]", "", name[:200].lower())
    return next((setting for pattern, setting in _SYNONYMS.items() if re.fullmatch(pattern, joined)), None)


def factors_of(name: str) -> tuple[str, ...]:
    """The settings whose product `name` is."""
    return _look_up(_PRODUCTS, name)


def meant_by(name: str) -> tuple[str, ...]:
    """The settings that `name` may stand for, the likeliest first."""
    if same := synonym(name):
        return (same,)
    return factors_of(name)[:1] or _look_up(_OTHER_NAMES, name)


def setting_suggestion(word: str, known: Collection[str]) -> str:
    """' Did you mean ...?' for the settings or flags that other tools call `word`, or else for similar names."""
    meant = [name for name in known if name.lstrip("-").replace("-", "_") in meant_by(word)]
    return f" Did you mean {' or '.join(meant)}?" if meant else suggestion(word, known)
