"""Group relative policy optimization."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object, send_to_device
from trl import GRPOTrainer, SyncRefModelCallback
from trl.models import prepare_deepspeed, prepare_fsdp
from trl.trainer.utils import add_fused_lm_head, disable_dropout_in_model

from trainers.compact.path import CompactPath
from trainers.mixins import Batch
from trainers.reference import ReferenceModelMixin
from trainers.reward_watch import RewardWatch, teaches
from trainers.rollouts import RolloutMixin
from trainers.runtime.console import gist, say
from trainers.runtime.errors import RunFailure
from trainers.runtime.processes import on_each_process
from trainers.runtime.sharding import shard_layers

# Given the rows, each one's sampled tokens and what TRL passes to reward functions: a reward for each. That is
# None where it doesn't apply, and NaN for an answer that can't be judged, which then has no reward at all.
Reward = Callable[[list[dict[str, Any]], list[list[int]], dict[str, Any]], list[float | None]]
IDLE_GROUPS = "groups_without_advantage"
_FORMAT_VERSION = 1


class GRPORecipeTrainer(RolloutMixin, ReferenceModelMixin, GRPOTrainer):
    head_statistics = ("entropy",)
    log_completions: bool
    _logs: dict[str, Any]  # TRL's latest answers, for `log_completions`
    _buffered_inputs: list[Batch]  # TRL's micro-batches of the current generation batch

    def __init__(self, *, rewards: dict[str, Reward], ref_model: Any = None, args: Any, **kwargs: Any) -> None:
        self._given_reference, self._reference_settings = ref_model, (args.beta, args.sync_ref_model)
        if ref_model is not None:
            # Or TRL would load one by the model's name, which lacks its merged adapter, new tokens and revision.
            args.beta, args.sync_ref_model = 0.0, False
        self.watch = RewardWatch()
        self._generated: Batch = {}
        self._eval_values: list[torch.Tensor] = []
        self._samples: list[str] = []
        super().__init__(reward_funcs=list(rewards.values()), args=args, **kwargs)
        self.reward_func_names = list(rewards)

    # The models.

    def finish_setup(self) -> None:
        super().finish_setup()
        if (reference := self._given_reference) is None:
            return
        args, self._given_reference = self.args, None
        self.beta, args.sync_ref_model = args.beta, _ = self._reference_settings
        if args.disable_dropout:
            disable_dropout_in_model(reference)
        add_fused_lm_head(reference, args.temperature, args.cast_lm_head_to_fp32, ("log_probs", "entropy"))
        if self.is_deepspeed_enabled:
            self.ref_model = prepare_deepspeed(reference, self.accelerator)
        elif self.is_fsdp_enabled:
            if self.accelerator.is_fsdp2:
                shard_layers(reference, self.accelerator)
            self.ref_model = prepare_fsdp(reference, self.accelerator)
        else:
            self.ref_model = self.accelerator.prepare_model(reference, evaluation_mode=True)
        if args.sync_ref_model:
            self.add_callback(SyncRefModelCallback(self.ref_model, self.accelerator))

    def frozen_models(self) -> Iterable[torch.nn.Module]:
        return [] if self.ref_model is None else [self.ref_model]

    def new_path(self, model: Any, autocast: bool) -> CompactPath:
        # Our head has no gradient for the entropy, and knows nothing of vLLM's candidate tokens.
        needs_stock_head = self._entropy_bonus_enabled or self.args.cast_lm_head_to_fp32 or self.use_vllm
        return CompactPath(model, self.head_statistics, autocast, True, self.temperature, needs_stock_head)

    # Rewards.

    def _calculate_rewards(self, inputs: list, prompts: list, completions: list, ids: list[list[int]]) -> torch.Tensor:
        """Answers x scorers, of all processes, with NaN where a scorer doesn't apply."""
        context = {"trainer_state": self.state, "log_extra": self._log_completion_extra, "log_metric": self._log_metric}
        try:
            columns = on_each_process(lambda: [reward(inputs, ids, context) for reward in self.reward_funcs])
        except RunFailure as error:
            raise RunFailure(
                f"{error} A changed reward is a changed run: to go on from a checkpoint's weights, name it as the "
                "model, with a new --output_dir."
            ) from error
        own = torch.tensor([[torch.nan if value is None else value for value in column] for column in columns]).T
        is_unjudged = torch.tensor([[value or 0.0 for value in column] for column in columns]).isnan().any(0)
        own[is_unjudged] = torch.nan  # or it would get 0, which may be the best of its group
        scores = self.accelerator.gather(own.float().contiguous().to(self.accelerator.device))
        self._look_at(scores.cpu(), gather_object(list(zip(prompts, ids, strict=True))))
        return scores

    def _look_at(self, scores: torch.Tensor, answers: list[tuple[Any, list[int]]]) -> None:
        totals = (scores * self.reward_weights).nansum(1).where(~scores.isnan().all(1), torch.nan)
        if totals.isinf().any() or scores.isinf().any():
            raise RunFailure("A reward is too large for 32 bits. Scale it, or --reward_weights, down.")
        is_cut = torch.tensor([ids[-1] not in self.eos_token_ids for _, ids in answers])
        if not self.model.training:
            lengths = torch.tensor([len(ids) for _, ids in answers])
            self._eval_values.append(torch.column_stack([totals, is_cut, lengths, scores]))
            return
        size = self.num_generations
        rewards, is_cut = totals.view(-1, size), is_cut.view(-1, size)
        self._samples = self._best_and_worst(rewards, answers)
        are_alike = all(answer == answers[index // size * size] for index, answer in enumerate(answers))
        if self.mask_truncated_completions:
            rewards = rewards.masked_fill(is_cut.all(1, keepdim=True), torch.nan)
        self._metrics["train"][IDLE_GROUPS].append(1 - teaches(rewards).float().mean().item())
        self.watch.see(dict(zip(self.reward_func_names, scores.T, strict=True)), rewards, is_cut, are_alike)

    def _best_and_worst(self, rewards: torch.Tensor, answers: list[tuple[Any, list[int]]]) -> list[str]:
        """Of the first group that has both."""
        group = int(teaches(rewards).int().argmax())
        order = rewards[group].nan_to_num(-torch.inf).argsort(descending=True, stable=True).tolist()
        first = group * self.num_generations
        lines = [f"  prompt: {gist(answers[first][0])}"]
        for index in (order[0], order[-1]):
            reward = "none" if rewards[group, index].isnan() else f"{rewards[group, index]:.4g}"
            lines.append(f"  reward {reward}: {gist(self.processing_class.decode(answers[first + index][1]), 160)}")
        return lines

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        shows_completions = self.log_completions
        self.log_completions = shows_completions and "loss" in logs
        try:
            super().log(logs, *args, **kwargs)
        finally:
            self.log_completions = shows_completions
        if "loss" in logs and self._samples:
            say("\n".join(self._samples))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        output = super().train(*args, **kwargs)
        if self.state.global_step >= self.state.max_steps:
            self.watch.conclude(self.reward_func_names)
        return output

    # Micro-batches.

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Batch:
        batch = super()._generate_and_score_completions(inputs)
        if not self.model.training:
            return batch
        self._generated = batch | {"row": torch.arange(len(inputs))}
        return self._generated

    def _prepare_inputs(self, generation_batch: Any) -> Batch:
        inputs = super()._prepare_inputs(generation_batch)
        generated, self._generated = self._generated, {}
        if generated and self.compact and (count := self._interchangeable_micro_batches()) > 1:
            # TRL has shuffled the answers. Each step keeps those that it got, with each prompt's side by side.
            rows = torch.cat([batch["row"] for batch in self._buffered_inputs])
            size = self.args.per_device_train_batch_size
            self._buffered_inputs = [
                {name: value[part] if value.dim() else value for name, value in generated.items()}
                for part in rows.view(-1, count * size).sort().values.view(-1, size)
            ]
            inputs = self._buffered_inputs[self._step % self.args.steps_per_generation]
        return inputs

    @property
    def _adds_up_by_answer(self) -> bool:
        """Whether an answer's part of the loss is the same whichever others share its micro-batch."""
        by_batch = self.top_entropy_quantile < 1 or self._entropy_bonus_enabled or self.aux_loss_enabled
        return not by_batch and self.loss_type != "bnpo"

    def _interchangeable_micro_batches(self) -> int:
        """How many in a row can swap answers without changing any step's gradient."""
        fewer, more = sorted((self.args.steps_per_generation, self.args.gradient_accumulation_steps))
        return fewer if self._adds_up_by_answer and more % fewer == 0 else 1

    def compute_loss(self, model: torch.nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        if self.compact and self.beta == 0 and self._adds_up_by_answer:
            # An answer with no advantage has no gradient, and the losses' denominators were counted before.
            no_advantage = (inputs["advantages"] == 0)[:, None]
            inputs = inputs | {"completion_mask": inputs["completion_mask"].masked_fill(no_advantage, 0)}
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        if self.model.training and not self._metrics["train"]["entropy"][-1]:
            self._metrics["train"]["entropy"].pop()  # no token was run, so it isn't known
        return loss

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor, logits_to_keep: int, **kwargs: Any
    ) -> Any:
        if self.compact and not attention_mask[:, -logits_to_keep:].any():
            # Nothing counts, but the optimizer and the other processes still need a gradient, of zeros.
            attention_mask, start = torch.zeros_like(attention_mask), input_ids.shape[1] - logits_to_keep
            attention_mask[0, start - 1 : start + 1] = 1
        return super()._get_per_token_logps_and_entropies(model, input_ids, attention_mask, logits_to_keep, **kwargs)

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
            "format_version": _FORMAT_VERSION,
            "micro_batches_done": self._step,
            "micro_batches": [] if is_used_up else self._buffered_inputs,
            "watch": asdict(self.watch),
        }
        torch.save(state, self._rollouts_file(Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and not self.args.ignore_data_skip and (file := self._rollouts_file(checkpoint)).is_file():
            state = torch.load(file, map_location="cpu", weights_only=True)
            self._step = state["micro_batches_done"]
            self._buffered_inputs = send_to_device(state["micro_batches"], self.args.device)
            self.watch = RewardWatch(**state["watch"])

    # Evaluation.

    def prediction_step(self, model: torch.nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """It has no loss: that is about zero however good the answers are."""
        self._decide_compact(model)
        beta, self.beta = self.beta, 0.0  # and so needs no reference pass
        try:
            with torch.no_grad(), self.compacted():
                self._prepare_inputs(inputs)
        finally:
            self.beta = beta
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
        means = dict(zip(names, values.double().nanmean(0).tolist(), strict=True))
        if values[:, 0].isnan().all():
            raise RunFailure(f"No eval answer got a reward: {', '.join(self.reward_func_names)} applied to none.")
        self._metrics["eval"].clear()
        self._metrics["eval"].update({name: [mean] for name, mean in means.items()})
        return output
