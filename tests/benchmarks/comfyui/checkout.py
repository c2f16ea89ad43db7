"""A user's checkout of ComfyUI, imported into this process. It starts no server, and writes only into `folder`."""

import asyncio
import logging
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from workflows.models.wan.denoiser import padded
from workflows.models.wan.i2v.outline import TOKENS
from workflows.stages.model_card import PLACES

EXTRA_NODES = ("model_advanced", "hunyuan", "wan", "video")


class ComfyUI:
    def __init__(self, checkout, folder):
        self.folder = folder
        sys.dont_write_bytecode = True
        sys.path.append(str(checkout))
        from comfy.cli_args import args

        args.cpu, args.base_directory = True, str(folder)
        for place in PLACES.values():
            (folder / place).mkdir(parents=True, exist_ok=True)
        import comfyui_version
        import nodes

        self.version, self.classes = comfyui_version.__version__, nodes.NODE_CLASS_MAPPINGS
        for name in EXTRA_NODES:
            file = checkout / "comfy_extras" / f"nodes_{name}.py"
            if not asyncio.run(nodes.load_custom_node(str(file), module_parent="comfy_extras")):
                sys.exit(f"{file} does not load. Install the checkout's requirements beside distillgate.")

    def install(self, workflow, files):
        """Link each file that it names, from `files` by name. An encoder or a VAE is an empty file."""
        import folder_paths

        for node in workflow.values():
            for key, name in node["inputs"].items():
                if node["class_type"] in PLACES and ("_name" in key or key == "image"):
                    link = self.folder / PLACES[node["class_type"]] / name
                    link.unlink(missing_ok=True)
                    link.symlink_to(files[name]) if name in files else link.touch()
        folder_paths.filename_list_cache.clear()

    def fault(self, workflow):
        """What its own validation finds, if anything."""
        import execution

        is_valid, error, _, by_node = asyncio.run(execution.validate_prompt("study", workflow, None))
        return None if is_valid and not by_node else (error, by_node)

    @torch.no_grad()
    def sample(self, workflow, ours):
        """The latents that would be decoded, as the transformer has them. `ours` stands for the encoders and VAE."""
        outputs, warnings = {}, []
        stand_ins = {"CLIPLoader": None, "CLIPVisionLoader": None}

        def encode(pixels):
            return latent_format().process_out(ours.encode_video(pixels.permute(3, 0, 1, 2) * 2 - 1))

        def latent_format():
            return outputs["1"][0].get_model_object("latent_format")

        def noise_sampler(x, seed=None):
            """On a CPU, ComfyUI's would begin by drawing the first noise again. Ours goes on from that one."""
            return lambda *_: torch.randn(x.shape)

        stand_ins["VAELoader"] = SimpleNamespace(encode=encode)
        with (
            mock.patch("comfy.k_diffusion.sampling.default_noise_sampler", noise_sampler),
            mock.patch("comfy.utils.PROGRESS_BAR_ENABLED", False),
            mock.patch.object(logging, "warning", warnings.append),
        ):
            for number, node in workflow.items():
                kind = node["class_type"]
                inputs = {k: outputs[x[0]][x[1]] if isinstance(x, list) else x for k, x in node["inputs"].items()}
                if kind == "VAEDecode":
                    break
                if kind == "CLIPTextEncode":
                    outputs[number] = ([[padded(ours.encode_text(inputs["text"]))[None], {}]],)
                elif kind == "CLIPVisionEncode":
                    outputs[number] = (SimpleNamespace(penultimate_hidden_states=ours.image[TOKENS][None]),)
                elif kind in stand_ins:
                    outputs[number] = (stand_ins[kind],)
                else:
                    outputs[number] = self._run(kind, inputs)
        if warnings:  # That is all it does about a key that it cannot load.
            raise ValueError(f"ComfyUI warns: {warnings[:3]}")
        return latent_format().process_in(inputs["samples"]["samples"]).movedim(1, -1)

    def _run(self, kind, inputs):
        node = self.classes[kind]
        return (
            node.execute(**inputs).args if hasattr(node, "define_schema") else getattr(node(), node.FUNCTION)(**inputs)
        )
