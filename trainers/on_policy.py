"""For TRL's trainers that sample answers as they train. List a mixin before the trainer.

TRL's loader gives a generation batch once for each micro-batch that will be cut from it, and samples on the first.
"""

import copy
import io
import math
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object, set_seed
from transformers import PreTrainedModel, Trainer, TrainingArguments
from trl import SyncRefModelCallback
from trl.models import prepare_deepspeed, prepare_fsdp
from trl.trainer.utils import add_fused_lm_head, disable_dropout_in_model

from trainers.compact.path import language_model
from trainers.images import from_stored_batches, to_stored_batches
from trainers.metric_names import IDLE_GROUPS
from trainers.models.generation_config import BANNED_TOKEN_FIELDS, only_generation_fields, report_unused_fields
from trainers.reward_watch import RewardWatch, best_and_worst, teaches
from trainers.runtime.console import notice, say
from trainers.runtime.errors import RunFailure
from trainers.runtime.files import FORMAT_VERSION
from trainers.runtime.processes import random_state_kept
from trainers.runtime.wrapping import Batch

_LARGEST_REWARD = 1e16  # their squares are summed, and an infinite spread would make every advantage zero


class OnPolicyMixin(Trainer):
    """The dry run's prompt tokens, and evaluations that differ by the model alone."""

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        self._rows = inputs
        return super()._generate_and_score_completions(inputs)

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        """Sample by the run's settings. TRL would take any that it leaves open from the model's generation_config."""
        model = language_model(self.model)
        # TRL finds an answer's end by its end token, so it would train on the padding that follows a stop string.
        used = () if self.args.use_vllm else BANNED_TOKEN_FIELDS
        report_unused_fields(model, used, "training samples answers")
        with only_generation_fields(model, used):
            return super()._generate_single_turn(*args, **kwargs)

    def _tokenize_prompts(self, prompts: list) -> tuple[list, Any]:
        if any(row.get("images") for row in self._rows):
            if not self._is_vlm:
                raise RunFailure("The stream has images, and its first rows had none. Move such a row to its start.")
            return super()._tokenize_prompts(prompts)
        running = {tool.__name__ for tool in getattr(self, "tools", None) or ()}
        for row, prompt in zip(self._rows, prompts, strict=True):
            shown = {tool.get("function", tool).get("name") for tool in row.get("tools") or ()} if running else set()
            # An environment may have added to the prompt, and a factory may have given tools that the rows don't list.
            if row.get("prompt_ids") is None or row["prompt"] != prompt or shown != running:
                return self._within_positions(super()._tokenize_prompts(prompts))
        return [row["prompt_ids"] for row in self._rows], None

    def _within_positions(self, tokenised: tuple[list, Any]) -> tuple[list, Any]:
        longest = max(map(len, tokenised[0]))
        if longest >= getattr(self.model.config.get_text_config(), "max_position_embeddings", math.inf):
            raise RunFailure(f"A prompt has grown to {longest:,} tokens, beyond the model's limit. Add less to it.")
        return tokenised

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        with random_state_kept():
            set_seed(self.args.seed, device_specific=True)
            return super().evaluate(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        # TRL would log None for a metric that had no value, such as a reward that applied to no answer.
        mode = "train" if self.model.training else "eval"
        known = {name: values for name, values in self._metrics[mode].items() if not all(map(math.isnan, values))}
        self._metrics[mode] = defaultdict(list, known)
        if not getattr(self, "log_completions", False):
            return super().log(logs, *args, **kwargs)
        with redirect_stdout(io.StringIO()) as printed:  # TRL prints control characters as they are
            super().log(logs, *args, **kwargs)
        if printed.getvalue():
            say(printed.getvalue().removesuffix("\n"))


class RewardsMixin(OnPolicyMixin):
    """For one that learns from `reward_funcs`: any reference, exact eval rewards, and an exact resume."""

    log_completions: bool
    _has_told_of_waiting = False
    _logs: dict[str, Any]  # TRL's latest answers, for `log_completions`
    _buffered_inputs: list[Batch] | None  # TRL's micro-batches of the current generation batch

    def __init__(self, *, args: TrainingArguments, ref_model: PreTrainedModel | None = None, **kwargs: Any) -> None:
        self.watch = RewardWatch()
        self._eval_values: list[torch.Tensor] = []
        self._samples: list[str] = []
        if ref_model is None:
            super().__init__(args=args, **kwargs)
            return
        # These trainers take no reference. They would load one by the model's name, which lacks its merged adapter,
        # new tokens and revision, so they are built as if they needed none.
        without_reference = copy.copy(args)
        without_reference.beta, without_reference.sync_ref_model = 0.0, False
        super().__init__(args=without_reference, **kwargs)
        self.beta = self.args.beta = args.beta
        self.args.sync_ref_model = args.sync_ref_model
        self._use_reference(ref_model)

    def _use_reference(self, reference: PreTrainedModel) -> None:
        args = self.args
        if args.disable_dropout:
            disable_dropout_in_model(reference)
        add_fused_lm_head(reference, args.temperature, getattr(args, "cast_lm_head_to_fp32", False))
        if self.is_deepspeed_enabled:
            self.ref_model = prepare_deepspeed(reference, self.accelerator)
        elif self.is_fsdp_enabled:
            self.ref_model = prepare_fsdp(reference, self.accelerator)
        else:
            self.ref_model = self.accelerator.prepare_model(reference, evaluation_mode=True)
        if args.sync_ref_model:
            self.add_callback(SyncRefModelCallback(self.ref_model, self.accelerator))

    # Watching the rewards.

    def _calculate_rewards(self, inputs: list, prompts: list, completions: list, ids: list[list[int]]) -> torch.Tensor:
        """TRL's, which are answers x functions of all processes, with NaN where a function doesn't apply."""
        scores = super()._calculate_rewards(inputs, prompts, completions, ids)
        is_waiting = getattr(self, "tools", None) and any(turns[-1].get("tool_calls") for turns in completions)
        if is_waiting and not self._has_told_of_waiting:
            self._has_told_of_waiting = True
            notice(
                "an answer ends in a tool call that got no result: that would exceed --max_completion_length, or the "
                "call --max_tool_calling_iterations. If the call was right, raise them"
            )
        prompts = [
            _as_text(prompt) if row.get("images") is not None else prompt
            for row, prompt in zip(inputs, prompts, strict=True)
        ]
        self._look_at(scores.cpu(), gather_object(list(zip(prompts, ids, strict=True))))
        return scores

    def _look_at(self, scores: torch.Tensor, answers: list[tuple[Any, list[int]]]) -> None:
        totals = (scores * self.reward_weights).nansum(1).where(~scores.isnan().all(1), torch.nan)
        if (totals.abs() > _LARGEST_REWARD).any() or (scores.abs() > _LARGEST_REWARD).any():
            raise RunFailure(
                f"A reward is beyond {_LARGEST_REWARD:g}, too large for 32 bits. Scale it, or --reward_weights, down."
            )
        is_cut = torch.tensor([ids[-1] not in self.eos_token_ids for _, ids in answers])
        if not self.model.training:
            lengths = torch.tensor([len(ids) for _, ids in answers])
            self._eval_values.append(torch.column_stack([totals, is_cut, lengths, scores]))
            return
        size = self.num_generations
        rewards, is_cut = totals.view(-1, size), is_cut.view(-1, size)
        self._samples = best_and_worst(rewards, answers, self.processing_class)
        are_alike = all(answer == answers[index // size * size] for index, answer in enumerate(answers))
        if self.mask_truncated_completions:
            rewards = rewards.masked_fill(is_cut.all(1, keepdim=True), torch.nan)
        self._metrics["train"][IDLE_GROUPS].append(1 - teaches(rewards).float().mean().item())
        self.watch.see(dict(zip(self.reward_func_names, scores.T, strict=True)), rewards, is_cut, are_alike)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        self.log_completions = self.args.log_completions and "loss" in logs
        super().log(logs, *args, **kwargs)
        if "loss" in logs and self._samples:
            say("\n".join(self._samples))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        output = super().train(*args, **kwargs)
        if self.state.global_step >= self.state.max_steps:
            self.watch.conclude(self.reward_func_names)
        return output

    # Checkpoints.

    def _rollouts_file(self, checkpoint: str | Path) -> Path:
        return Path(checkpoint, f"rollouts_{self.args.process_index}.pt")

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        """With the answers that are still to be trained on. The weights that sampled them are gone."""
        super()._save_checkpoint(model, trial)
        if self.args.save_only_model:
            return
        is_used_up = self._step % (self.args.steps_per_generation * self.num_iterations) == 0
        state = {
            "format_version": FORMAT_VERSION,
            "micro_batches_done": self._step,
            "micro_batches": [] if is_used_up else to_stored_batches(self._buffered_inputs or []),
            "watch": asdict(self.watch),
        }
        torch.save(state, self._rollouts_file(Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and not self.args.ignore_data_skip and self._rollouts_file(checkpoint).is_file():
            state = torch.load(self._rollouts_file(checkpoint), map_location="cpu", weights_only=True)
            self._step = state["micro_batches_done"]
            self._buffered_inputs = from_stored_batches(state["micro_batches"], self.args.device)
            self.watch = RewardWatch(**state["watch"])

    # Evaluation.

    def prediction_step(self, model: torch.nn.Module, inputs: list, *args: Any, **kwargs: Any) -> Any:
        """It has no loss, which is about zero however good the answers are, and so needs no reference pass."""
        self.beta = 0.0
        try:
            with torch.no_grad():
                self._prepare_inputs(inputs)
        finally:
            self.beta = self.args.beta
        return None, None, None

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's metrics are means of batch means, with the rows that fill the last batch. These are exact."""
        self._eval_values = []
        training_logs = copy.deepcopy(self._logs)  # or eval answers would replace the step's in `completions/`
        output = super().evaluation_loop(dataloader, *args, **kwargs)
        self._logs = training_logs
        values = torch.cat(self._eval_values)[: len(dataloader.dataset) * self.num_generations_eval]
        names = ["reward", "completions/clipped_ratio", "completions/mean_length"]
        names += [f"rewards/{name}/mean" for name in self.reward_func_names]
        self.example_values = dict(zip(names, values.T, strict=True))
        means = dict(zip(names, values.double().nanmean(0).tolist(), strict=True))
        if values[:, 0].isnan().all():
            raise RunFailure(f"No eval answer got a reward: {', '.join(self.reward_func_names)} applied to none.")
        if getattr(self, "tools", None):  # only TRL knows which tokens were results, so these are means of its batches
            for name in ("completions/mean_length", "tools/call_frequency", "tools/failure_frequency"):
                means[name] = torch.tensor(self._metrics["eval"][name]).nanmean().item()
        self._metrics["eval"].clear()
        self._metrics["eval"].update({name: [mean] for name, mean in means.items()})
        return output


def _as_text(prompt: list[dict[str, Any]]) -> str:
    """Of one whose turns are parts, with an image among them."""
    return " ".join(part.get("text", "<image>") for part in prompt[-1]["content"])
