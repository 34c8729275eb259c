"""Convert a model to GGUF with llama.cpp's programs, and check the result in the server that it is made for.

The steps run in a staging folder, and the files move to --output_dir only once all checks have passed:

1. Save the model in Hugging Face format, with its adapter merged and a chat template for the server.
2. Convert that folder to a 16-bit GGUF file, and check it against transformers.
3. If --quantization asks for another type, quantize the file, and check it again.
"""

from __future__ import annotations

import re
import shlex
import shutil
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from recipes.config.arguments import AskArguments
from recipes.config.values import instantiate
from recipes.data.tools import load_tools
from recipes.data.types import new_turn
from recipes.inference.saved_model import SavedModel
from recipes.inference.settings import InferenceArguments
from recipes.storage.files import full_disk_explained, locked, scratch
from recipes.storage.written import WrittenFiles
from recipes.tools.export import servers
from recipes.tools.export.check import Case, check, expected_cases, expected_tool_cases
from recipes.tools.export.model_folder import save_for_converter
from recipes.tools.export.programs import CONVERTER, LlamaCpp, end_leftovers, run_program
from recipes.tools.export.templates import context_size, jinja_template, modelfile
from trainers.models.endings import end_token_ids
from trainers.models.heads import LM_HEAD
from trainers.runtime.console import notice, say
from trainers.runtime.errors import Refusal

if TYPE_CHECKING:
    from recipes.export import ExportArguments

_CONVERTER_TYPES = ("f16", "bf16")  # These are written by the converter itself, without llama-quantize.
_WEIGHT_TYPE = re.compile(r"b?f16|f32|[it]?q\d\w*|mxfp4\w*")  # such as bf16, q8_0, iq4_xs or mxfp4_moe
_HOW_TO_INSTALL = "You can install it from conda-forge or Homebrew."
_MODELFILE = "Modelfile"


def export(options: ExportArguments) -> None:
    """Write the model to --output_dir as a GGUF file, with a Modelfile for Ollama, and print how to serve it."""
    model = _open_model(options)
    llama_cpp = LlamaCpp(options.llama_cpp)
    exporter = _Exporter(model, options, llama_cpp)

    input_files = [options.system_prompt_file] if options.system_prompt_file else []
    output = WrittenFiles(Path(options.output_dir or "outputs/export").expanduser(), input_files)
    staging = output.private.resolve() / "export"
    with locked(staging.with_suffix(".lock"), output.folder), full_disk_explained("the export", output.folder):
        end_leftovers(staging)
        with scratch(staging):
            files = exporter.write_files(staging)
            output.move_in(files)
    _print_how_to_serve([output.folder / name for name in files], exporter.name, options.format)


def _open_model(options: ExportArguments) -> SavedModel:
    """Return the model, set to compute in float32 on the CPU. Refuse reward models and image fine-tunes."""
    inference = instantiate(InferenceArguments, vars(options) | {"use_cpu": True, "dtype": "float32"})
    # --tools applies only to some prompts of the check, so it must not become part of every prompt.
    prompting = instantiate(AskArguments, vars(options) | {"tools": None})
    model = SavedModel(options.model_name_or_path, inference, prompting)

    if model.source.head is not LM_HEAD:
        raise Refusal(
            f"{model.name} is a reward model, which can't be exported for llama.cpp or Ollama. If it is an adapter, "
            "`recipes merge` turns it into a standalone model for transformers."
        )
    if model.record.uses_images:
        raise Refusal(
            f"{model.name} was fine-tuned on images, but an exported model takes only text. Use `recipes merge` "
            "instead, and serve its folder with a server that uses the model's own processor, such as vLLM or "
            "`transformers serve`."
        )
    if model.source.has_towers:
        notice("The model's vision tower (its image encoder) is not exported, so the exported model takes only text.")
    return model


def _print_how_to_serve(paths: list[Path], model_name: str, export_format: str) -> None:
    """Print the exported files, which are the GGUF file and then any Modelfile, and the command that serves them."""
    quoted_paths = [shlex.quote(str(path)) for path in paths]
    if export_format == "ollama":
        _, modelfile_path = quoted_paths
        command = f"ollama create {model_name} --file {modelfile_path} && ollama run {model_name}"
    else:
        [gguf_path] = quoted_paths
        command = f"llama-server --model {gguf_path}"
    say(f"Wrote {' and '.join(quoted_paths)}. To serve the model, run:\n  {command}")


class _Exporter:
    """Makes and checks the files of one export."""

    def __init__(self, model: SavedModel, options: ExportArguments, llama_cpp: LlamaCpp) -> None:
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
        self.needs_tools = bool(self.tool_schemas) or (model.record.uses_tools and is_chat_model)

        self.chat_template = jinja_template(model, self.needs_tools)
        self.context_length = context_size(model, options.prompt or [])
        if self.is_for_ollama:
            self._modelfile_text(gguf_name="")  # This refuses a chat template that a Modelfile can't express.

        self.server_program = self._find_server()
        if model.system_prompt:
            say("The system prompt is built into the export. It is used for requests that have no system prompt.")

    def write_files(self, staging: Path) -> dict[str, Path]:
        """Make and check the export in `staging`. Return its files by name: the GGUF file, and then any Modelfile."""
        converted_type = self.weight_type if self.weight_type in _CONVERTER_TYPES else "f16"
        gguf = self._convert(staging, converted_type)
        cases = self._cases_to_check()
        self.model.release()  # This frees the model's memory for the server.
        files = self._complete_and_check(gguf, cases, is_quantized=False)

        if self.quantizer and self.weight_type != converted_type:
            quantized_gguf = staging / f"{self.name}-{self.weight_type}.gguf"
            run_program([self.quantizer, gguf, quantized_gguf, self.weight_type.upper()], staging)
            files = self._complete_and_check(quantized_gguf, cases, is_quantized=True)
        return files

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

    def _convert(self, staging: Path, weight_type: str) -> Path:
        """Convert the model to an f16 or bf16 GGUF file in `staging` with llama.cpp's converter, and return it."""
        gguf = staging / f"{self.name}-{weight_type}.gguf"
        model_folder = staging / self.name
        save_for_converter(self.model, model_folder, self.chat_template, adds_bos=bool(self.bos_ids))

        say("Converting the model to GGUF with llama.cpp.")
        converter = self.llama_cpp.folder / CONVERTER
        flags = ["--outtype", weight_type, "--outfile", str(gguf)]
        run_program([self.llama_cpp.python, converter, model_folder, *flags], staging, HF_HUB_OFFLINE="1")
        shutil.rmtree(model_folder)

        # The converter makes the server add BOS whenever the tokenizer does, even if the trained prompts have none.
        tokenizer = self.model.tokenizer
        tokenizer_adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        if tokenizer_adds_bos and not self.bos_ids:
            self._turn_off_bos(gguf, staging)
        return gguf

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

    def _complete_and_check(self, gguf: Path, cases: list[Case], is_quantized: bool) -> dict[str, Path]:
        """Write a Modelfile beside `gguf` if it is for Ollama, check it in the server if there is one, and return both.

        The files are returned by name. If the server's prompts or stops differ from `cases`, `RunFailure` is raised.
        """
        files = {gguf.name: gguf}
        if self.is_for_ollama:
            files[_MODELFILE] = gguf.with_name(_MODELFILE)
            files[_MODELFILE].write_bytes(self._modelfile_text(gguf.name).encode())

        if self.server_program:
            title = f"{gguf.name} in {Path(self.server_program).name}"
            with self._running_server(self.server_program, gguf) as ask_server:
                check(ask_server, cases, self.model, title, is_quantized)
        return files

    def _running_server(self, program: str, gguf: Path) -> AbstractContextManager[servers.Ask]:
        """Return a context manager that serves `gguf` with Ollama or llama-server, and yields a function to ask it."""
        if self.is_for_ollama:
            return servers.ollama(program, gguf.with_name(_MODELFILE), self.bos_ids)
        tokenizer = self.model.tokenizer
        end_token_id = end_token_ids(tokenizer)[0] if self.model.trained_as == "chat" else tokenizer.eos_token_id
        return servers.llama_server(program, gguf, end_token_id, self.context_length)

    def _modelfile_text(self, gguf_name: str) -> str:
        """Return the Ollama Modelfile for the exported GGUF file."""
        adds_bos = bool(self.bos_ids)
        return modelfile(self.model, gguf_name, adds_bos, self.context_length, self.needs_tools)


def _export_name(model: SavedModel) -> str:
    """Return a name for the GGUF file and the Ollama model, of lower-case letters, digits and hyphens."""
    folder_name = Path(model.source.name).name.lower()
    return re.sub(r"[^a-z0-9]+", "-", folder_name).strip("-") or "model"


def _bos_ids_for_server(model: SavedModel) -> list[int]:
    """Return [the BOS token's id] if the server should add that token to each prompt, and otherwise [].

    A server adds BOS either always or never, whatever the template writes. It should if both the tokenizer's own
    encodings and the prompts that the model was trained on start with BOS.
    """
    bos_ids = [model.tokenizer.bos_token_id]
    tokenizer_adds_bos = model.tokenizer.encode("a")[:1] == bos_ids
    prompts_start_with_bos = model.prompt_ids([new_turn("user", "a")])[:1] == bos_ids
    return bos_ids if tokenizer_adds_bos and prompts_start_with_bos else []
