"""The settings of the model and its LoRA adapter: TRL's `ModelConfig`, with other defaults and a few checks."""

from dataclasses import dataclass
from typing import Literal

from trl import ModelConfig

from recipes.config.values import setting
from trainers.runtime.errors import Refusal


@dataclass
class ModelArguments(ModelConfig):
    dtype: Literal["auto", "bfloat16", "float16", "float32"] | None = setting(
        None,
        "The data type of the weights. The default is float32, or bfloat16 with LoRA if the hardware supports it.",
    )
    lora_dropout: float = setting(0.0, "The dropout probability for the inputs of the LoRA layers.")
    freeze_vision_tower: bool = setting(
        True, "Leave the image encoder and its projector unchanged. With false, they are trained too."
    )

    def __post_init__(self) -> None:
        """Refuse a --lora_dropout that is out of range, and quantized or float16 weights without LoRA."""
        super().__post_init__()
        if not 0 <= self.lora_dropout < 1:
            raise Refusal("--lora_dropout must be at least 0 and less than 1.")
        if self.is_quantized and not self.use_peft:
            raise Refusal(
                "Quantized weights can't be trained directly. Add --use_peft to train a LoRA adapter on them, or "
                "remove --load_in_4bit and --load_in_8bit."
            )
        if self.dtype == "float16" and not self.use_peft:
            raise Refusal(
                "--dtype float16 can't be used for full fine-tuning, because small updates would underflow. Remove "
                "--dtype. To compute in float16 and keep float32 weights, pass --fp16."
            )

    @property
    def is_quantized(self) -> bool:
        return self.load_in_4bit or self.load_in_8bit
