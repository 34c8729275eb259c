"""Convert a model to GGUF with llama.cpp's programs, and check the result in the server that it is made for.

The steps run in a staging folder, and the files move to --output_dir only once all checks have passed:

1. Save the model in Hugging Face format, with its adapter merged and a chat template for the server.
2. For a vision-language model, convert the vision tower and its connector to a GGUF file, called the projector.
3. Convert the language model to a 16-bit GGUF file, and check it against transformers.
4. If --quantization asks for another type, quantize the language model's file, and check it again.

The export is scored only after that, so nothing that goes wrong in scoring can lose it.
"""

from __future__ import annotations

import re
import shlex
import shutil
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from recipes.config.arguments import AskArguments
from recipes.config.values import instantiate
from recipes.data.tools import load_tools
from recipes.data.types import new_turn
from recipes.inference.local import LocalModel
from recipes.inference.names import has_model_config
from recipes.inference.settings import InferenceArguments
from recipes.storage.files import RECORD_FILE, full_disk_explained, locked, scratch
from recipes.storage.written import WrittenFiles
from recipes.task.record import Task
from recipes.task.writing import write_task
from recipes.tools.export import servers
from recipes.tools.export.check import Case, check, check_image, expected_cases, expected_tool_cases
from recipes.tools.export.files import ExportedFiles
from recipes.tools.export.model_folder import save_for_converter
from recipes.tools.export.programs import CONVERTER, LlamaCpp, ProgramFailure, ServerFailure, end_leftovers, run_program
from recipes.tools.export.scores import ExportScorer
from recipes.tools.export.templates import context_size, jinja_template, modelfile
from trainers.models.endings import end_token_ids
from trainers.models.heads import LM_HEAD
from trainers.runtime.console import notice, say
from trainers.runtime.errors import Refusal, RunFailure

if TYPE_CHECKING:
    from recipes.export import ExportArguments

_CONVERTER_TYPES = ("f16", "bf16")  # These are written by the converter itself, without llama-quantize.
_WEIGHT_TYPE = re.compile(r"b?f16|f32|[it]?q\d\w*|mxfp4\w*")  # such as bf16, q8_0, iq4_xs or mxfp4_moe
_HOW_TO_INSTALL = "You can install it from conda-forge or Homebrew."
_MODELFILE = "Modelfile"
_LLAMA_SERVER_URL = "http://127.0.0.1:8080/v1"  # This is llama-server's default address.


def export(options: ExportArguments) -> ExportedFiles:
    """Write the GGUF files to --output_dir, with its task and any Modelfile. Score them, and print how to serve."""
    model = _open_model(options)
    llama_cpp = LlamaCpp(options.llama_cpp)
    exporter = _Exporter(model, options, llama_cpp)
    task = _task_of_export(model)
    scorer = None
    if options.wants_scores:
        scorer = ExportScorer.for_model(model, options, llama_cpp.program("llama-server"))

    input_files = [options.system_prompt_file] if options.system_prompt_file else []
    output = WrittenFiles(Path(options.output_dir or "outputs/export").expanduser(), input_files)
    staging = output.private.resolve() / "export"
    with locked(staging.with_suffix(".lock"), output.folder), full_disk_explained("the export", output.folder):
        end_leftovers(staging)
        with scratch(staging):
            *unquantized, staged_files = exporter.write_files(staging)
            output.discard(staged_files.scores_name)  # Those are the scores of a file that is about to be replaced.
            output.move_in({path.name: path for path in staged_files.paths})
            has_task = _save_task(task, output, staging)
            files = staged_files.in_folder(output.folder)
            say(f"Wrote {' and '.join(map(_quoted, files.paths))}.")

            if scorer:
                # The projector has been moved, and it is the same for both files.
                exports = [*(replace(staged, projector=files.projector) for staged in unquantized), files]
                _score(scorer, exports, task, output, staging)
    _print_how_to_serve(files, exporter.name, task if has_task else Task())
    return files


def _open_model(options: ExportArguments) -> LocalModel:
    """Return the model, set to compute in float32 on the CPU. Refuse one that would be useless as an export."""
    inference = instantiate(InferenceArguments, vars(options) | {"use_cpu": True, "dtype": "float32"})
    # --tools applies only to some prompts of the check, so it must not become part of every prompt.
    prompting = instantiate(AskArguments, vars(options) | {"tools": None, "max_eval_samples": None})
    model = LocalModel.open(options.model_name_or_path, inference, prompting)

    if model.source.head is not LM_HEAD:
        raise Refusal(
            f"{model.name} is a reward model, which can't be exported for llama.cpp or Ollama. If it is an adapter, "
            "`recipes merge` turns it into a standalone model for transformers."
        )
    if options.text_only and model.task.uses_images:
        raise Refusal(f"{model.name} was fine-tuned on images, so it needs its projector. Remove --text_only.")
    return model


def _task_of_export(model: LocalModel) -> Task:
    """Return the model's task, with the system prompt and the template arguments that are built into the export."""
    task = model.task
    system_prompt = model.system_prompt or None
    return replace(
        task,
        system_prompt=system_prompt,
        system_prompt_is_private=task.system_prompt_is_private and system_prompt == task.system_prompt,
        chat_template_kwargs=task.chat_template_kwargs | (model.data.chat_template_kwargs or {}),
        # An export needs no other model, and the name of one may be a local path.
        base={},
        base_weights=None,
        reference=None,
        reference_revision=None,
        reference_weights=None,
    )


def _save_task(task: Task, output: WrittenFiles, staging: Path) -> bool:
    """Write the export's recipe.json, unless the folder holds a model that has its own. Return whether it was."""
    if has_model_config(str(output.folder)):
        notice(
            f"{output.folder} also holds a model for transformers, so the export gets no {RECORD_FILE} of its own. To "
            "use the export with `recipes serve` or `recipes evaluate`, give it an --output_dir of its own."
        )
        return False
    write_task(staging, task, frozen={})
    output.move_in({RECORD_FILE: staging / RECORD_FILE})
    return True


def _score(scorer: ExportScorer, exports: list[ExportedFiles], task: Task, output: WrittenFiles, staging: Path) -> None:
    """Score the files, and save the scores beside the last of them, which is the export. Only report any failure."""
    try:
        output.write_json(exports[-1].scores_name, scorer.score(exports, task, log_folder=staging))
    except Exception as error:  # It may be anything, such as a lack of memory or a fault in the user's own scorer.
        reason = error if isinstance(error, Refusal | RunFailure) else repr(error)
        notice(f"The export is complete, but scoring it failed. {reason}")


def _print_how_to_serve(files: ExportedFiles, model_name: str, task: Task) -> None:
    """Print the command that serves the files, and for a task that the server can't apply, the one that does."""
    llama_server = f"llama-server --model {_quoted(files.gguf)}"
    if files.projector:
        llama_server += f" --mmproj {_quoted(files.projector)}"
    if files.modelfile:
        ollama = f"ollama create {model_name} --file {_quoted(files.modelfile)} && ollama run {model_name}"
        say(f"To serve the model, run:\n  {ollama}")
    else:
        say(f"To serve the model, run:\n  {llama_server}")

    if not (task.prompt_template or task.is_classifier):
        return
    lacking = "labels" if task.is_classifier else "prompt template"
    if task.is_classifier and task.prompt_template:
        lacking = "prompt template and labels"
    recipes_serve = f"recipes serve {_quoted(files.gguf.parent)} --base_url {_LLAMA_SERVER_URL}"
    if files.modelfile:  # Ollama takes no grammar, so only llama-server can be held to the labels.
        say(f"Ollama doesn't know the model's {lacking}. To ask it as it was trained, run both of these instead:")
        say(f"  {llama_server}\n  {recipes_serve}")
    else:
        say(f"llama-server doesn't know the model's {lacking}. To ask it as it was trained, also run:")
        say(f"  {recipes_serve}")


def _quoted(path: Path) -> str:
    return shlex.quote(str(path))


class _Exporter:
    """Makes and checks the files of one export."""

    def __init__(self, model: LocalModel, options: ExportArguments, llama_cpp: LlamaCpp) -> None:
        """Find the programs and make the chat template, so that an impossible export is refused before any work."""
        self.model = model
        self.options = options
        self.llama_cpp = llama_cpp
        self.is_for_ollama = options.format == "ollama"
        self.name = _export_name(model)

        self.weight_type = options.quantization.lower()
        self.quantizer = self._find_quantizer()
        self.bos_ids = _bos_ids_for_server(model)

        is_chat_model = model.trained_as == "chat"
        self.tool_schemas = load_tools(options.tools).schemas
        if self.tool_schemas and not is_chat_model:
            raise Refusal(f"{model.name} was not trained on chats, so it can't be given tools. Remove --tools.")
        self.needs_tools = bool(self.tool_schemas) or (model.task.uses_tools and is_chat_model)

        self.chat_template = jinja_template(model, self.needs_tools)
        self.context_length = context_size(model, options.prompt or [])
        if self.is_for_ollama:
            self._modelfile_text(gguf_names=[])  # This refuses a chat template that a Modelfile can't express.

        self.server_program = self._find_server()
        if model.system_prompt:
            say("The system prompt is built into the export. It is used for requests that have no system prompt.")

    def write_files(self, staging: Path) -> list[ExportedFiles]:
        """Make and check the export in `staging`. Return the 16-bit files, and then any quantized ones."""
        converted_type = self.weight_type if self.weight_type in _CONVERTER_TYPES else "f16"
        files = self._convert(staging, converted_type)
        cases = self._cases_to_check()
        self.model.release()  # This frees the model's memory for the server.
        exports = [self._complete_and_check(files, cases, is_quantized=False)]

        if self.quantizer and self.weight_type != converted_type:
            quantized_gguf = staging / f"{self.name}-{self.weight_type}.gguf"
            run_program([self.quantizer, files.gguf, quantized_gguf, self.weight_type.upper()], staging)
            exports.append(self._complete_and_check(replace(files, gguf=quantized_gguf), cases, is_quantized=True))
        return exports

    def _find_quantizer(self) -> str | None:
        """Return the path of llama-quantize, or None. Refuse a --quantization that is unknown or can't be made."""
        if not _WEIGHT_TYPE.fullmatch(self.weight_type):
            raise Refusal(
                f"--quantization {self.options.quantization} is an unknown type. Pass f16, or one of llama.cpp's "
                "quantization types, such as q8_0 or q4_k_m."
            )
        quantizer = self.llama_cpp.program("llama-quantize")
        if not quantizer and self.weight_type not in _CONVERTER_TYPES:
            raise Refusal(
                f"--quantization {self.weight_type} needs llama.cpp's llama-quantize program, which is not on the "
                f"PATH. {_HOW_TO_INSTALL}"
            )
        return quantizer

    def _find_server(self) -> str | None:
        """Return the path of the server program to check the export in, or None if it is missing or --check is off."""
        if not self.options.check:
            return None
        name = "ollama" if self.is_for_ollama else "llama-server"
        path = self.llama_cpp.program(name)
        if not path:
            notice(
                f"The export is NOT checked, because the {name} program is not on the PATH. Exporting anyway. "
                f"{_HOW_TO_INSTALL}"
            )
        return path

    def _convert(self, staging: Path, weight_type: str) -> ExportedFiles:
        """Convert the model to f16 or bf16 GGUF files in `staging` with llama.cpp's converter, and return them."""
        model_folder = staging / self.name
        save_for_converter(self.model, model_folder, self.chat_template, adds_bos=bool(self.bos_ids))

        # The projector comes first, because it is quick to make and its failure may end the export.
        projector = None
        if self.model.source.has_towers and not self.options.text_only:
            projector = self._convert_projector(model_folder, weight_type)

        say("Converting the model to GGUF with llama.cpp.")
        gguf = staging / f"{self.name}-{weight_type}.gguf"
        self._run_converter(model_folder, gguf, weight_type)
        shutil.rmtree(model_folder)

        # The converter makes the server add BOS whenever the tokenizer does, even if the trained prompts have none.
        tokenizer = self.model.tokenizer
        tokenizer_adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        if tokenizer_adds_bos and not self.bos_ids:
            self._turn_off_bos(gguf, staging)
        return ExportedFiles(gguf, projector)

    def _convert_projector(self, model_folder: Path, weight_type: str) -> Path | None:
        """Convert the vision tower and its connector to a GGUF file beside `model_folder`, and return that.

        If the converter can't, refuse a model that was fine-tuned on images, and return None for any other. Only trying
        tells whether it can: it lists architectures such as LLaVA, of which it converts only some variants.
        """
        say("Converting the vision tower to a projector (an mmproj file) with llama.cpp.")
        projector = model_folder.with_name(f"mmproj-{self.name}-{weight_type}.gguf")
        try:
            self._run_converter(model_folder, projector, weight_type, "--mmproj")
        except ProgramFailure as failure:
            model_type = self.model.source.config.model_type
            cause = f"llama.cpp's converter can't make a projector for this {model_type} model ({failure.last_line})"
            if self.model.task.uses_images:
                raise Refusal(
                    f"{self.model.name} was fine-tuned on images, but {cause}, so the export would take only text. "
                    "Try a newer llama.cpp, or run `recipes merge` and serve its folder with vLLM or "
                    "`transformers serve`."
                ) from failure
            notice(f"The exported model takes only text, because {cause}.")
            return None
        return projector

    def _run_converter(self, model_folder: Path, gguf: Path, weight_type: str, *extra_flags: str) -> None:
        converter = self.llama_cpp.folder / CONVERTER
        flags = ["--outtype", weight_type, "--outfile", str(gguf), *extra_flags]
        run_program([self.llama_cpp.python, converter, model_folder, *flags], gguf.parent, HF_HUB_OFFLINE="1")

    def _turn_off_bos(self, gguf: Path, staging: Path) -> None:
        """Edit the GGUF file's metadata, so that a server doesn't add a BOS token to each prompt."""
        script = self.llama_cpp.folder / "gguf-py" / "gguf" / "scripts" / "gguf_set_metadata.py"
        false = ""  # The script reads any other text as true, even "false".
        run_program([self.llama_cpp.python, script, gguf, "tokenizer.ggml.add_bos_token", false, "--force"], staging)

    def _cases_to_check(self) -> list[Case]:
        """Return the check's prompts with the answers that transformers gives, or [] if there will be no check."""
        if not self.server_program:
            return []
        own_prompts = self.options.prompt or []
        cases = expected_cases(self.model, own_prompts)
        if self.needs_tools:
            cases += expected_tool_cases(self.model, own_prompts, self.tool_schemas)
        return cases

    def _complete_and_check(self, files: ExportedFiles, cases: list[Case], is_quantized: bool) -> ExportedFiles:
        """Add a Modelfile if the export is for Ollama, check the files in the server if there is one, and return them.

        If the server's prompts or stops differ from `cases`, or if it can't take an image, `RunFailure` is raised.
        """
        if self.is_for_ollama:
            gguf_names = [path.name for path in (files.gguf, files.projector) if path]
            modelfile_path = files.gguf.with_name(_MODELFILE)
            modelfile_path.write_bytes(self._modelfile_text(gguf_names).encode())
            files = replace(files, modelfile=modelfile_path)

        if self.server_program:
            self._check_in_server(self.server_program, files, cases, is_quantized)
        return files

    def _check_in_server(self, program: str, files: ExportedFiles, cases: list[Case], is_quantized: bool) -> None:
        """Serve the files, compare the replies with `cases`, and send an image if there is a projector."""
        server_name = Path(program).name
        try:
            with self._running_server(program, files) as client:
                check(client, cases, self.model, f"{files.gguf.name} in {server_name}", is_quantized)
                # Quantizing leaves the projector as it is, so it is tested only once.
                if files.projector and not is_quantized:
                    check_image(client)
        except ServerFailure as failure:
            if not files.projector:
                raise
            # A server may know fewer architectures than the converter. Ollama 0.24 crashes on Qwen3-VL, for example.
            remedy = "Use --format gguf" if self.is_for_ollama else "Try a newer llama-server"
            if not self.model.task.uses_images:
                remedy += ", or try --text_only, which leaves the projector out"
            raise RunFailure(
                f"{server_name} failed to run this {self.model.source.config.model_type} model with its projector, "
                f"so nothing was written. {remedy}.\n{failure}"
            ) from failure

    def _running_server(self, program: str, files: ExportedFiles) -> AbstractContextManager[servers.Client]:
        """Return a context manager that serves the files with Ollama or llama-server, and yields a client for it."""
        if files.modelfile:
            return servers.ollama(program, files.modelfile, self.bos_ids)
        tokenizer = self.model.tokenizer
        end_token_id = end_token_ids(tokenizer)[0] if self.model.trained_as == "chat" else tokenizer.eos_token_id
        return servers.llama_server(program, files, end_token_id, self.context_length)

    def _modelfile_text(self, gguf_names: list[str]) -> str:
        """Return the Ollama Modelfile for the exported GGUF files."""
        adds_bos = bool(self.bos_ids)
        return modelfile(self.model, gguf_names, adds_bos, self.context_length, self.needs_tools)


def _export_name(model: LocalModel) -> str:
    """Return a name for the GGUF file and the Ollama model, of lower-case letters, digits and hyphens."""
    folder_name = Path(model.source.name).name.lower()
    return re.sub(r"[^a-z0-9]+", "-", folder_name).strip("-") or "model"


def _bos_ids_for_server(model: LocalModel) -> list[int]:
    """Return [the BOS token's id] if the server should add that token to each prompt, and otherwise [].

    A server adds BOS either always or never, whatever the template writes. It should if both the tokenizer's own
    encodings and the prompts that the model was trained on start with BOS.
    """
    bos_ids = [model.tokenizer.bos_token_id]
    tokenizer_adds_bos = model.tokenizer.encode("a")[:1] == bos_ids
    prompts_start_with_bos = model.prompt_ids([new_turn("user", "a")])[:1] == bos_ids
    return bos_ids if tokenizer_adds_bos and prompts_start_with_bos else []
