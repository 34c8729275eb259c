"""The example recipe of the first release, as its users saved it. Never edit it."""

from dataclasses import dataclass, replace

from recipes import sft
from recipes.run.lifecycle import run_command
from trainers import compute_entropy
from trainers.language import SFTRecipeTrainer


@dataclass
class Arguments:
    entropy_bonus: float = 0.1


class CuriousTrainer(SFTRecipeTrainer):
    bonus = 0.0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = super().compute_loss(model, dict(inputs), return_outputs, num_items_in_batch)
        if not model.training:
            return loss
        logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        entropy = compute_entropy(logits[:, :-1][inputs["labels"][:, 1:] != -100])
        return loss - self.bonus * entropy.sum() / num_items_in_batch


def make_trainer(job):
    trainer = CuriousTrainer(**job.trainer_arguments())
    trainer.bonus = job.settings.own.entropy_bonus
    return trainer


RECIPE = replace(sft.RECIPE, name="curious", arguments=Arguments, make_trainer=make_trainer)

if __name__ == "__main__":
    run_command(RECIPE, None)
