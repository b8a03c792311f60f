"""Makes the saved traces: `make traces`, or `make traces ONLY=sdxl-unet`.

Those in data/traces are presets. Those in data/measurements/traces are the models of published runs.
"""

import dataclasses
import sys

import torch
from torch import nn
from torch.nn import functional

import gpumodel as gm
from gpumodel.paths import DATA
from gpumodel.tracing.from_config import traced_config


def whisper(layers, width, bins, vocab):
    sizes = {"layers": layers, "attention_heads": width // 64, "ffn_dim": 4 * width}
    stacks = {f"{stack}_{key}": size for stack in ("encoder", "decoder") for key, size in sizes.items()}
    return {"model_type": "whisper", "d_model": width, "num_mel_bins": bins, "vocab_size": vocab, **stacks}


CONFIGS = {
    "whisper-small": whisper(12, 768, 80, 51865),
    "whisper-large-v3": whisper(32, 1280, 128, 51866),
    "convnext-base-224": {"model_type": "convnext", "depths": [3, 3, 27, 3], "hidden_sizes": [128, 256, 512, 1024]}
    | {"num_labels": 1000},
    "vit-base-patch32-224": {"model_type": "vit", "patch_size": 32, "num_labels": 1000},
}


def unet(widths, attends, **others):
    from diffusers import UNet2DConditionModel

    down = [f"{'CrossAttn' * attention}DownBlock2D" for attention in attends]
    up = [block.replace("Down", "Up") for block in reversed(down)]
    blocks = {"block_out_channels": widths, "down_block_types": down, "up_block_types": up}
    heads = [width // 64 for width in widths]
    return UNet2DConditionModel(**blocks, attention_head_dim=heads, use_linear_projection=True, **others)


def sdxl_unet():
    """On the latents of a 1,024 x 1,024 image, and 77 tokens of text."""
    own = {"transformer_layers_per_block": [1, 2, 10], "cross_attention_dim": 2048, "addition_embed_type": "text_time"}
    own |= {"addition_time_embed_dim": 256, "projection_class_embeddings_input_dim": 2816}
    return gm.trace(
        lambda: unet([320, 640, 1280], [False, True, True], **own),
        torch.empty(1, 4, 128, 128),
        torch.ones(1, dtype=torch.long),
        torch.empty(1, 77, 2048),
        added_cond_kwargs={"text_embeds": torch.empty(1, 1280), "time_ids": torch.empty(1, 6)},
    )


class StableDiffusion2(nn.Module):
    """The U-Net trains. The image and text encoders are frozen, and run in every step."""

    def __init__(self):
        from diffusers import AutoencoderKL
        from transformers import CLIPTextConfig, CLIPTextModel

        super().__init__()
        self.unet = unet([320, 640, 1280, 1280], [True, True, True, False], cross_attention_dim=1024)
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
        self.vae = AutoencoderKL(**blocks, block_out_channels=[128, 256, 512, 512], layers_per_block=2)
        sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 23, "num_attention_heads": 16}
        self.text = CLIPTextModel(CLIPTextConfig(**sizes, hidden_act="gelu"))
        self.vae.requires_grad_(False)
        self.text.requires_grad_(False)

    def forward(self, images, steps, tokens):
        with torch.autocast("cuda", enabled=False):  # they are 16-bit models
            latents = self.vae.encode(images.to(self.vae.dtype)).latent_dist.sample()
            text = self.text(tokens).last_hidden_state
        noise = torch.randn_like(latents)
        return functional.mse_loss(self.unet(latents + noise, steps, text).sample, noise)


def stable_diffusion_2():
    steps, tokens = torch.ones(1, dtype=torch.long), torch.ones(1, 77, dtype=torch.long)
    return gm.trace(StableDiffusion2, torch.empty(1, 3, 512, 512), steps, tokens)


def modulated(values, shift, scale):
    return functional.layer_norm(values, values.shape[-1:]) * (1 + scale[:, None]) + shift[:, None]


class DiTBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, stream, condition):
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(functional.silu(condition)).chunk(6, 1)
        qkv = self.qkv(modulated(stream, shift, scale)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2)
        stream = stream + gate[:, None] * self.out(attended)
        return stream + mlp_gate[:, None] * self.down(functional.gelu(self.up(modulated(stream, mlp_shift, mlp_scale))))


class DiT(nn.Module):
    """DiT-XL/2 (Peebles and Xie 2023), on the 32 x 32 latents of a 256 x 256 image."""

    def __init__(self, width=1152):
        super().__init__()
        self.patches = nn.Conv2d(4, width, 2, stride=2)
        self.positions = nn.Parameter(torch.zeros(256, width), requires_grad=False)
        self.time = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))
        self.classes = nn.Embedding(1001, width)
        self.blocks = nn.ModuleList(DiTBlock(width, 16) for _ in range(28))
        self.modulation, self.head = nn.Linear(width, 2 * width), nn.Linear(width, 2 * 2 * 8)

    def forward(self, latents, frequencies, labels):
        stream = (self.patches(latents).flatten(2).transpose(1, 2) + self.positions.to(latents.dtype)).contiguous()
        condition = self.time(frequencies) + self.classes(labels)
        for block in self.blocks:
            stream = block(stream, condition)
        return self.head(modulated(stream, *self.modulation(functional.silu(condition)).chunk(2, 1)))


def dit():
    return gm.trace(DiT, torch.empty(1, 4, 32, 32), torch.empty(1, 256), torch.ones(1, dtype=torch.long))


MODULES = {"sdxl-unet": sdxl_unet}
MEASURED = {"stable-diffusion-2": stable_diffusion_2, "dit-xl-2": dit}


def made(name):
    model = traced_config(CONFIGS[name], name) if name in CONFIGS else (MODULES | MEASURED)[name]()
    return dataclasses.replace(model, name=name)


if __name__ == "__main__":
    for name in sys.argv[1:] or [*CONFIGS, *MODULES, *MEASURED]:
        model = made(name)
        gm.save_trace(model, DATA / ("measurements/traces" if name in MEASURED else "traces") / f"{name}.json")
        print(name, model.trace, *model.trace.gaps, flush=True)
