"""Mixins for TRL's trainers that sample answers as they train: GRPO, RLOO and distillation.

    class GRPORecipeTrainer(RewardsMixin, GRPOTrainer): ...

Such a trainer samples answers to a *generation batch* of prompts, and splits them into several micro-batches. TRL's
loader repeats the generation batch once for each of those micro-batches, and TRL samples only the first time.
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
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput
from trl import SyncRefModelCallback
from trl.models import prepare_deepspeed, prepare_fsdp
from trl.trainer.utils import add_fused_lm_head, disable_dropout_in_model

from trainers.compact.path import unwrap_peft_model
from trainers.images import from_stored_batches, to_stored_batches
from trainers.metric_names import IDLE_GROUPS
from trainers.models.generation_config import BANNED_TOKEN_FIELDS, only_generation_fields, report_unused_fields
from trainers.reward_watch import Prompt, RewardWatch, SampledAnswer, describe_best_and_worst, has_unequal_rewards
from trainers.runtime.console import notice, say
from trainers.runtime.errors import RunFailure
from trainers.runtime.files import FORMAT_VERSION
from trainers.runtime.processes import preserve_random_state
from trainers.runtime.wrapping import Batch

Row = dict[str, Any]  # one row of the data set
TokenizedPrompts = tuple[list[list[int]], object]  # each prompt's token ids, and what TRL needs for images or None

# TRL sums the squares of the rewards in float32. If that overflowed, every advantage would be zero.
_LARGEST_REWARD = 1e16
# With tools, only TRL knows which tokens were tool results. So these eval metrics stay means of its batch means.
_METRICS_LEFT_TO_TRL_WITH_TOOLS = ("completions/mean_length", "tools/call_frequency", "tools/failure_frequency")


class OnPolicyMixin(Trainer):
    """Prompts the model with the tokens that a dry run shows, and seeds each evaluation. List it before the trainer."""

    def _generate_and_score_completions(self, inputs: list[Row]) -> Batch:
        """Remember the rows that TRL is about to answer, since it passes only their prompts to `_tokenize_prompts`."""
        self._current_rows = inputs
        return super()._generate_and_score_completions(inputs)

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> object:
        """Sample with the run's settings only. TRL would fill any that are unset from the model's generation_config."""
        model = unwrap_peft_model(self.model)
        # Stop strings are not used. TRL finds an answer's end by its end token, so it would train on the padding that
        # follows a stop string.
        used_fields = () if self.args.use_vllm else BANNED_TOKEN_FIELDS
        report_unused_fields(model, used_fields, "answers are sampled for training")
        with only_generation_fields(model, used_fields):
            return super()._generate_single_turn(*args, **kwargs)

    def _tokenize_prompts(self, prompts: list[Prompt]) -> TokenizedPrompts:
        """Return the rows' own `prompt_ids` if they still match the prompts. Otherwise, let TRL tokenise them."""
        rows = self._current_rows
        if any(row.get("images") for row in rows):
            if not self._is_vlm:
                raise RunFailure(
                    "A row of the streamed data has images, but the first rows had none, so the run was set up for "
                    "text only. Move a row that has images to the start of the data."
                )
            return super()._tokenize_prompts(prompts)

        tool_names = {tool.__name__ for tool in getattr(self, "tools", None) or ()}  # Not every trainer has tools.
        if all(_has_valid_prompt_ids(row, prompt, tool_names) for row, prompt in zip(rows, prompts, strict=True)):
            return [row["prompt_ids"] for row in rows], None

        tokenized = super()._tokenize_prompts(prompts)
        self._check_prompt_lengths(prompt_ids=tokenized[0])
        return tokenized

    def _check_prompt_lengths(self, prompt_ids: list[list[int]]) -> None:
        """Raise `RunFailure` if a prompt fills the model's whole context."""
        longest = max(len(ids) for ids in prompt_ids)
        context_length = getattr(self.model.config.get_text_config(), "max_position_embeddings", math.inf)
        if longest >= context_length:
            raise RunFailure(
                f"With the text that its environment or its tools add, a prompt has grown to {longest:,} tokens, which "
                "leaves no room for an answer within the model's limit. Add less text to the prompts."
            )

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Evaluate from the same seed each time, so that two evaluations differ only because the model has changed."""
        with preserve_random_state():
            set_seed(self.args.seed, device_specific=True)
            return super().evaluate(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Log as TRL does, but omit metrics that have no value, and escape control characters in printed answers."""
        # TRL would log None for a metric whose values are all NaN, such as a reward that applied to no answer.
        mode = "train" if self.model.training else "eval"
        metrics_with_values = defaultdict(list)
        for name, values in self._metrics[mode].items():
            if not all(math.isnan(value) for value in values):
                metrics_with_values[name] = values
        self._metrics[mode] = metrics_with_values

        if not getattr(self, "log_completions", False):
            super().log(logs, *args, **kwargs)
            return
        with redirect_stdout(io.StringIO()) as printed:
            super().log(logs, *args, **kwargs)
        if printed.getvalue():
            say(printed.getvalue().removesuffix("\n"))


class RewardsMixin(OnPolicyMixin):
    """Extends `OnPolicyMixin` for a trainer that learns from `reward_funcs`.

    It adds a `ref_model` argument, warnings about useless rewards, exact eval rewards, and an exact resume at any step.
    """

    # These are TRL's attributes.
    log_completions: bool
    _logs: dict[str, Any]  # the latest answers, for `log_completions`
    _buffered_inputs: list[Batch] | None  # the micro-batches of the current generation batch

    _has_warned_of_unanswered_call = False

    def __init__(self, *, args: TrainingArguments, ref_model: PreTrainedModel | None = None, **kwargs: Any) -> None:
        """Build TRL's trainer, and make it use `ref_model` as its reference if one is given."""
        self.reward_watch = RewardWatch()
        self._eval_answer_batches: list[torch.Tensor] = []  # `_record_eval_answers` describes these.
        self._sample_lines: list[str] = []  # They show the best and the worst answer to a recent prompt.
        if ref_model is None:
            super().__init__(args=args, **kwargs)
            return

        # TRL's trainers take no `ref_model`. They would load one by the model's name, and so without a merged adapter,
        # new tokens or the right revision. So the trainer is built as if it needed no reference, and is then given one.
        args_without_reference = copy.copy(args)
        args_without_reference.beta = 0.0
        args_without_reference.sync_ref_model = False
        super().__init__(args=args_without_reference, **kwargs)
        self.beta = args.beta
        self.args.beta = args.beta
        self.args.sync_ref_model = args.sync_ref_model
        self._set_up_reference(ref_model)

    def _set_up_reference(self, reference: PreTrainedModel) -> None:
        """Prepare a reference model as TRL prepares one that it has loaded itself, and store it as `ref_model`."""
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

    def _calculate_rewards(
        self, inputs: list[Row], prompts: list[Prompt], completions: list, completion_ids: list[list[int]]
    ) -> torch.Tensor:
        """Return TRL's scores unchanged, after recording them for the logs and the metrics.

        The scores have the shape (answers of all processes, reward functions), with NaN where a function doesn't apply.
        """
        scores = super()._calculate_rewards(inputs, prompts, completions, completion_ids)
        self._warn_of_unanswered_tool_call(completions)

        own_answers = [
            SampledAnswer(_without_images(row, prompt), token_ids)
            for row, prompt, token_ids in zip(inputs, prompts, completion_ids, strict=True)
        ]
        cpu_scores = scores.cpu()
        answers = gather_object(own_answers)
        rewards = self._total_rewards(cpu_scores)
        is_truncated = torch.tensor([answer.token_ids[-1] not in self.eos_token_ids for answer in answers])
        if self.model.training:
            self._record_train_answers(answers, rewards, is_truncated, cpu_scores)
        else:
            self._record_eval_answers(answers, rewards, is_truncated, cpu_scores)
        return scores

    def _warn_of_unanswered_tool_call(self, completions: list) -> None:
        """Print a notice, once in a run, if an answer ends with a tool call for which it got no result."""
        if self._has_warned_of_unanswered_call or not getattr(self, "tools", None):
            return
        if any(messages[-1].get("tool_calls") for messages in completions):
            self._has_warned_of_unanswered_call = True
            notice(
                "A sampled answer ends with a tool call that got no result. Either the result didn't fit within "
                "--max_completion_length, or the call exceeded --max_tool_calling_iterations. The run continues with "
                "the answer as it is. If the model was right to make the call, raise those limits."
            )

    def _total_rewards(self, scores: torch.Tensor) -> torch.Tensor:
        """Return the weighted sum of each answer's scores, or NaN if it has none. Fail if a reward is too large."""
        weighted_sums = (scores * self.reward_weights).nansum(1)
        has_any_score = ~scores.isnan().all(1)
        rewards = weighted_sums.where(has_any_score, torch.nan)
        if (rewards.abs() > _LARGEST_REWARD).any() or (scores.abs() > _LARGEST_REWARD).any():
            raise RunFailure(
                f"A reward's absolute value is above {_LARGEST_REWARD:g}, which is too large to train on in 32 bits. "
                "Make the reward functions return smaller numbers, or lower --reward_weights."
            )
        return rewards

    def _record_train_answers(
        self, answers: list[SampledAnswer], rewards: torch.Tensor, is_truncated: torch.Tensor, scores: torch.Tensor
    ) -> None:
        """Choose sample answers for the log, and check that a generation batch gives the model something to learn.

        Each argument has one entry per answer, and the answers to a prompt are consecutive.
        """
        group_size = self.num_generations
        rewards = rewards.view(-1, group_size)
        is_truncated = is_truncated.view(-1, group_size)
        self._sample_lines = describe_best_and_worst(rewards, answers, self.processing_class)

        if self.mask_truncated_completions:  # The loss then ignores a group whose answers are all truncated.
            rewards = rewards.masked_fill(is_truncated.all(1, keepdim=True), torch.nan)
        useful_share = has_unequal_rewards(rewards).float().mean().item()
        self._metrics["train"][IDLE_GROUPS].append(1 - useful_share)

        scores_by_function = dict(zip(self.reward_func_names, scores.T, strict=True))
        answers_are_identical = _are_identical_within_groups(answers, group_size)
        self.reward_watch.record_batch(scores_by_function, rewards, is_truncated, answers_are_identical)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Log the metrics. Show sampled answers with the logs of a training step, but not with any others."""
        is_training_step = "loss" in logs
        self.log_completions = self.args.log_completions and is_training_step
        super().log(logs, *args, **kwargs)
        if is_training_step and self._sample_lines:
            say("\n".join(self._sample_lines))

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train, and if the last step was reached, report any problem with the rewards of the run as a whole."""
        output = super().train(*args, **kwargs)
        if self.state.global_step >= self.state.max_steps:
            self.reward_watch.report_at_end(self.reward_func_names)
        return output

    # Checkpoints.

    def _rollouts_file(self, checkpoint: str | Path) -> Path:
        """Return the file in a checkpoint that holds this process's sampled answers."""
        return Path(checkpoint, f"rollouts_{self.args.process_index}.pt")

    def _save_checkpoint(self, model: torch.nn.Module, trial: object) -> None:
        """Save a checkpoint, together with the sampled answers if they are still to be trained on.

        A resumed run couldn't sample those answers again, because the weights have changed since they were sampled.
        """
        super()._save_checkpoint(model, trial)
        if self.args.save_only_model:
            return
        micro_batches_per_generation = self.args.steps_per_generation * self.num_iterations
        is_generation_finished = self._step % micro_batches_per_generation == 0  # TRL's `_step` counts micro-batches.
        state = {
            "format_version": FORMAT_VERSION,
            "micro_batches_done": self._step,
            "micro_batches": [] if is_generation_finished else to_stored_batches(self._buffered_inputs or []),
            "watch": asdict(self.reward_watch),
        }
        checkpoint = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        torch.save(state, self._rollouts_file(checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Restore the optimizer and the scheduler, and also the sampled answers that `_save_checkpoint` has stored."""
        super()._load_optimizer_and_scheduler(checkpoint)
        if not checkpoint or self.args.ignore_data_skip:
            return
        path = self._rollouts_file(checkpoint)
        if path.is_file():
            state = torch.load(path, map_location="cpu", weights_only=True)
            self._step = state["micro_batches_done"]
            self._buffered_inputs = from_stored_batches(state["micro_batches"], self.args.device)
            self.reward_watch = RewardWatch(**state["watch"])

    # Evaluation.

    def prediction_step(
        self, model: torch.nn.Module, inputs: list[Row], *args: Any, **kwargs: Any
    ) -> tuple[None, None, None]:
        """Sample and score answers to a batch of eval prompts, and return no loss.

        The loss would be about zero however good the answers are. Without it, the reference model need not run.
        """
        self.beta = 0.0  # This makes TRL skip the reference model.
        try:
            with torch.no_grad():
                self._prepare_inputs(inputs)  # TRL samples here, and calls `_calculate_rewards`.
        finally:
            self.beta = self.args.beta
        return None, None, None

    def _record_eval_answers(
        self, answers: list[SampledAnswer], rewards: torch.Tensor, is_truncated: torch.Tensor, scores: torch.Tensor
    ) -> None:
        """Store an eval batch as a tensor with a row for each answer, and a column for each of `_eval_metric_names`."""
        lengths = torch.tensor([len(answer.token_ids) for answer in answers])
        self._eval_answer_batches.append(torch.column_stack([rewards, is_truncated, lengths, scores]))

    def _eval_metric_names(self) -> list[str]:
        """Return the metrics that are the means of the columns which `_record_eval_answers` stores, in their order."""
        per_function = [f"rewards/{name}/mean" for name in self.reward_func_names]
        return ["reward", "completions/clipped_ratio", "completions/mean_length", *per_function]

    def evaluation_loop(self, dataloader: DataLoader, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """Evaluate as TRL does, and then replace its metrics with exact means over the eval answers.

        TRL's metrics are means of batch means, and include the rows that are repeated to fill the last batch.
        """
        self._eval_answer_batches = []
        # Without this copy, the eval answers would replace those of the training step in the `completions/` folder.
        training_logs = copy.deepcopy(self._logs)
        output = super().evaluation_loop(dataloader, *args, **kwargs)
        self._logs = training_logs

        answer_count = len(dataloader.dataset) * self.num_generations_eval  # type: ignore[arg-type]
        values = torch.cat(self._eval_answer_batches)[:answer_count]  # Any further rows are repeats.
        names = self._eval_metric_names()
        self.example_values = dict(zip(names, values.T, strict=True))  # for --dump_evaluations
        if self.example_values["reward"].isnan().all():
            raise RunFailure(
                f"No eval answer got a reward, because the reward functions ({', '.join(self.reward_func_names)}) "
                "applied to none of them. Make a reward function return numbers, and not None, for the eval rows."
            )

        means = dict(zip(names, values.double().nanmean(0).tolist(), strict=True))
        if getattr(self, "tools", None):
            for name in _METRICS_LEFT_TO_TRL_WITH_TOOLS:
                means[name] = torch.tensor(self._metrics["eval"][name]).nanmean().item()
        # TRL logs the mean of each of these private lists.
        self._metrics["eval"].clear()
        self._metrics["eval"].update({name: [mean] for name, mean in means.items()})
        return output


def _has_valid_prompt_ids(row: Row, prompt: Prompt, tool_names: set[str]) -> bool:
    """Return whether a row's `prompt_ids` are the tokens of the prompt that TRL is about to answer with these tools."""
    if row.get("prompt_ids") is None:
        return False
    if row["prompt"] != prompt:  # An environment may have added text to the prompt.
        return False
    if not tool_names:
        return True
    # A recipe's factory may have given the trainer tools that the rows don't list.
    listed_names = {tool.get("function", tool).get("name") for tool in row.get("tools") or ()}
    return listed_names == tool_names


def _without_images(row: Row, prompt: Any) -> Prompt:
    """Return a row's prompt for the log. For a row with images, that is its last message, with "<image>" for each."""
    if row.get("images") is None:
        return prompt
    return " ".join(part.get("text", "<image>") for part in prompt[-1]["content"])


def _are_identical_within_groups(answers: list[SampledAnswer], group_size: int) -> bool:
    """Return whether each group of `group_size` consecutive answers consists of copies of its first answer."""
    return all(answer == answers[index - index % group_size] for index, answer in enumerate(answers))
