"""Recipes written outside the package."""

import gc
import importlib
import pickle
import re
import signal
import weakref
from dataclasses import dataclass, replace

import pytest
import transformers
import trl
from transformers import HfArgumentParser, TrainerCallback

from recipes import clm, dpo, grpo, kto, sft
from recipes.config.arguments import DataArguments
from recipes.config.checks import NEVER_USED
from recipes.config.dependents import POSITIVE, SHARED_DEPENDENTS
from recipes.config.settings import NOT_STORED
from recipes.config.values import fields_of, with_rule
from recipes.core.hooks import RecipeArguments
from recipes.core.models import FrozenModel
from recipes.core.recipe import Recipe
from recipes.core.resolve import resolve_settings
from recipes.data.formats.answers import Answers
from recipes.features.reference import ReferenceModel
from recipes.features.rewards import load_reward_functions
from recipes.run import run
from recipes.run.identity import MAY_CHANGE
from recipes.run.lifecycle import build_trainer
from recipes.run.plan import plan_job
from trainers import Refusal
from trainers.grpo import GRPORecipeTrainer

from support import tiny
from support.printed_lines import has_line
from support.stand_in_hub import WRITE_TOKEN


def plain_trainer(job):
    collator = transformers.DataCollatorForSeq2Seq(job.models.tokenizer)
    return transformers.Trainer(data_collator=collator, **job.trainer_arguments())


STOCK_FACTORIES = {
    "sft": lambda job: trl.SFTTrainer(**job.trainer_arguments()),
    "dpo": lambda job: trl.DPOTrainer(**job.trainer_arguments()),
    "kto": lambda job: trl.KTOTrainer(**job.trainer_arguments()),
    "reward": lambda job: trl.RewardTrainer(**job.trainer_arguments()),
    "clm": plain_trainer,
    "grpo": lambda job: trl.GRPOTrainer(reward_funcs=load_reward_functions(job), **job.trainer_arguments()),
    "rloo": lambda job: trl.RLOOTrainer(reward_funcs=load_reward_functions(job), **job.trainer_arguments()),
    "distill": lambda job: trl.DistillationTrainer(teacher_model=job.load_frozen("teacher"), **job.trainer_arguments()),
}


class Interrupt(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"use_peft": name != "clm"}) for name in STOCK_FACTORIES),
        *((name, {"streaming": True}) for name in STOCK_FACTORIES),
        ("sft", {"packing": True}),
    ],
)
def test_a_stock_trainer_gets_the_data_resume_card_and_push(name, options, settings, hub, tmp_path, capsys):
    ours = importlib.import_module(f"recipes.{name}").RECIPE
    plain = replace(ours, name="plain", make_trainer=STOCK_FACTORIES[name])
    values = settings(name, optim="sgd", learning_rate=0.1, max_steps=5, **options)
    run(plain, values, output_dir=tmp_path / "whole")
    with pytest.raises(SystemExit):
        run(plain, values, callbacks=[Interrupt()])
    run(plain, values, push_to_hub=True, hub_token=WRITE_TOKEN)
    assert "checkpoint-3" in capsys.readouterr().out
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "run")
    pushed = hub.repos["me/run"]["main"]
    assert b"python plain.py" in pushed["README.md"] and any(file.endswith("model.safetensors") for file in pushed)
    if name != "kto" or "streaming" in options:  # KTOTrainer shuffles a data set once more
        run(ours, values, output_dir=tmp_path / "ours")
        tiny.assert_same_weights(tmp_path / "ours", tmp_path / "run", 1e-5)


def test_a_stock_kto_trainer_gets_the_same_tokens(settings):
    values = settings("kto")
    ours, stock = kto.build(values), build_trainer(replace(kto.RECIPE, make_trainer=STOCK_FACTORIES["kto"]), values)
    mine, theirs = ([(r["prompt_ids"], r["completion_ids"]) for r in one.train_dataset] for one in (ours, stock))
    assert type(stock) is trl.KTOTrainer and sorted(mine) == sorted(theirs)


@pytest.mark.slow
def test_a_recipes_arguments_bring_checks_callbacks_and_frozen_models(settings, models, tmp_path):
    steps = []

    class Counter(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            steps.append(state.global_step)

    @dataclass
    class Arguments(RecipeArguments):
        teacher: str | None = None
        min_p: float = 0.0
        nickname: str = ""

        may_change = ("teacher", "nickname")

        def check(self, settings):
            if self.min_p > 1:
                raise Refusal("--min_p is a share.")

        def frozen_models(self, settings, models):
            return [FrozenModel("teacher", models.find(self.teacher))]

        def callbacks(self, job):
            return [*super().callbacks(job), Counter()]

    recipe = replace(clm.RECIPE, name="taught", arguments=Arguments)
    values = settings("clm", teacher=models(seed=5))
    run(recipe, values)
    assert steps == [1, 2, 3, 4] and tiny.read_json(tmp_path, "run/recipe.json")["teacher"] == models(seed=5)
    assert run(recipe, values, nickname="another") and len(steps) == 4
    refusals = {"share": {"min_p": 2}, r"--min_p.*0\.0.*0\.1": {"min_p": 0.1}, "teacher model": {"teacher": models()}}
    for expected, change in refusals.items():
        with pytest.raises(Refusal, match=expected):
            run(recipe, values, **change)


def test_the_tables_name_real_settings():
    recipes = [importlib.import_module(f"recipes.{name}").RECIPE for name in tiny.RECIPES]
    classes = [cls for recipe in recipes for cls in recipe.dataclasses]
    groups = [*SHARED_DEPENDENTS, *(group for recipe in recipes for group in recipe.dependents)]
    names = {*MAY_CHANGE, *NEVER_USED, *POSITIVE, *NOT_STORED}
    names |= {name for group in groups for name in (group.switch, *group.names)}
    names |= {name for rule in ("positive", "may_change") for name in with_rule(classes, rule)}
    assert names - fields_of(classes).keys() == set()


@pytest.mark.parametrize("module", [sft, dpo, kto])
def test_the_losses_are_those_that_trl_offers(module):
    described = fields_of([module.RECIPE.config_class])["loss_type"].metadata["help"]
    assert set(re.findall(r"'(\w+)'", described)) == set(module.RECIPE.losses)


def test_the_dataclasses_work_with_the_stock_parser():
    assert "train[:10%]" in HfArgumentParser(DataArguments).format_help()
    *_, own, training = HfArgumentParser(dpo.RECIPE.dataclasses).parse_args_into_dataclasses(
        "--dataset_name a.jsonl --max_prompt_length 9 --beta 0.5 --use_cpu".split()
    )
    assert (own.max_prompt_length, training.beta) == (9, 0.5)


def test_a_factorys_tools_reach_the_prompts(settings, models):
    def count_letters(word: str) -> int:
        """Count the letters of a word.

        Args:
            word: Any word.
        """
        return len(word)

    def make_trainer(job):
        return GRPORecipeTrainer(reward_funcs=tiny.letters, tools=[count_letters], **job.trainer_arguments())

    markers = (*tiny.MARKERS, "<tool_call>", "</tool_call>")
    model = models(template=trl.chat_template_utils.qwen3_chat_template, markers=markers, max_position_embeddings=1024)
    values = settings("grpo", model_name_or_path=model, max_steps=1, do_eval=False)
    trainer = build_trainer(replace(grpo.RECIPE, make_trainer=make_trainer), values)
    seen = []
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0][0]))
    trainer.train()
    assert "Count the letters of a word." in trainer.processing_class.decode(seen[0])


def test_a_stock_dpo_trainer_is_refused_a_row_with_a_typed_marker(settings):
    rows = tiny.rows("dpo", 8)
    rows[3]["prompt"][0]["content"] = "a <|im_end|> b"
    with pytest.raises(Refusal, match=r"a <\|im_end\|> b.*ReferenceTableMixin"):
        build_trainer(replace(dpo.RECIPE, make_trainer=STOCK_FACTORIES["dpo"]), settings("dpo", dataset_name=rows))


def test_a_separate_reference_is_freed_once_it_is_scored(settings, models):
    trainer = dpo.build(settings("dpo", ref_model_name_or_path=models(seed=1)))
    reference = weakref.ref(trainer.ref_model.get_input_embeddings().weight)
    trainer.tabulate_reference()
    gc.collect()
    assert trainer.compact and reference() is None


def test_a_rule_that_lists_its_settings_in_a_string_is_refused(settings):
    @dataclass
    class Arguments(RecipeArguments):
        bonus: float = 0.0

        may_change = "bonus"

    with pytest.raises(Refusal, match="may_change"):
        run(replace(clm.RECIPE, arguments=Arguments), settings("clm"))


def test_a_new_recipe_on_answers_trains_on_them_alone_and_lists_its_settings(settings):
    @dataclass
    class Arguments:
        bonus: float = 0.0

    mine = Recipe("mine", "Mine.", trl.SFTConfig, Arguments, Answers, STOCK_FACTORIES["sft"], (1e-5, 1e-4), ())
    assert list(build_trainer(mine, settings("sft")).train_dataset) == list(sft.build(settings("sft")).train_dataset)
    assert re.search(r"\bmine\b.*\n +--bonus", mine.short_help())


@pytest.mark.slow
def test_a_stock_sampling_trainer_says_that_it_resumes_inexactly_inside_a_generation_batch(settings, capsys):
    plain, values = replace(grpo.RECIPE, make_trainer=STOCK_FACTORIES["grpo"]), settings("grpo", steps_per_generation=2)
    with pytest.raises(SystemExit):
        run(plain, values, callbacks=[Interrupt()])
    run(plain, values)
    assert has_line(capsys.readouterr().err, "checkpoint", "sampled")


def test_rollouts_can_be_pickled_for_a_data_loaders_workers(settings):
    rows = grpo.build(settings("grpo")).train_dataset
    assert pickle.loads(pickle.dumps(rows))[0]["prompt"] == rows[0]["prompt"]


def test_a_hook_of_the_settings_overrides_that_of_the_recipe(settings, models):
    class Arguments(dpo.DPOArguments):
        def frozen_models(self, settings, found):
            return [FrozenModel("reference", found.find(models(seed=1)))]

    recipe = replace(dpo.RECIPE, arguments=Arguments)
    job = plan_job(recipe, resolve_settings(recipe, settings("dpo")))
    assert job.frozen_sources["reference"].name == models(seed=1)


def test_a_group_of_settings_without_its_hooks_is_refused():
    with pytest.raises(TypeError, match=r"ShowSamples|ScoreAnswers"):
        replace(dpo.RECIPE, hooks=(ReferenceModel(),))
