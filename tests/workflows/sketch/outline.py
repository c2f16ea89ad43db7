from types import MappingProxyType

from workflows.models.protocol import Flops, Outline, Refusal, Shapes

SPACE, TIME, CHANNELS, WORDS, LETTERS = 4, 2, 3, 8, 64


class SketchOutline(Outline):
    components = MappingProxyType(
        {"transformer": "transformer", "vae": "vae", "reader": "text_encoder", "scheduler": "other"}
    )
    text_keys, image_keys = ("letters",), ("first_frame",)
    text_limit = 1000

    def check_geometry(self, geometry):
        if geometry.height % SPACE or geometry.width % SPACE or geometry.num_frames % TIME != 1:
            raise Refusal(f"A sketch cannot be {geometry}.")

    def check_architecture(self, architecture, source):
        if architecture["model_index"]["_class_name"] != "Sketch":
            raise Refusal(f"{source} is no sketch.")

    def mini_architecture(self, size):
        return {"transformer": {"width": size.width, "depth": size.blocks}}

    def shapes(self, architecture, geometry):
        grid = geometry.num_frames // TIME + 1, geometry.height // SPACE, geometry.width // SPACE
        width = architecture["transformer"]["width"]
        condition = {"letters": (LETTERS, WORDS), "first_frame": (*grid[1:], CHANNELS)}
        return Shapes((*grid, CHANNELS), grid, width, width // 2, condition)

    def flops(self, architecture, shapes):
        work = architecture["transformer"]["depth"] * shapes.tokens * shapes.width
        return Flops(8 * work * shapes.width, 4 * work * shapes.tokens)


OUTLINE = SketchOutline()
