"""Convert a model or an adapter for llama.cpp or Ollama, and check it in that server."""

import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from recipes.config.arguments import AskArguments
from recipes.config.command import Command
from recipes.config.values import instantiate, setting
from recipes.data.tools import load_tools
from recipes.data.types import new_turn
from recipes.inference.model import InferenceArguments
from recipes.inference.saved_model import SavedModel
from recipes.inference.serving import servers
from recipes.inference.serving.check import Case, check, expected_cases, expected_tool_cases
from recipes.inference.serving.programs import CONVERTER, LlamaCpp, end_leftovers, run_program
from recipes.inference.serving.templates import context_size, jinja_template, modelfile
from recipes.storage.files import RECORD_FILES, full_disk_explained, locked, scratch
from recipes.storage.written import WrittenFiles
from recipes.task.record import as_trained
from trainers.models.endings import end_token_ids, stop_tokens
from trainers.models.heads import LM_HEAD
from trainers.models.merging import save_standalone, write_merged
from trainers.models.portable import edited
from trainers.runtime.console import notice, say
from trainers.runtime.errors import Refusal

_SIXTEEN_BITS = ("f16", "bf16")
_GET_PROGRAMS = "conda-forge and Homebrew have it"


@dataclass
class ExportArguments:
    model_name_or_path: str = setting("", "A model, an adapter, a run or a checkpoint.")
    output_dir: str | None = setting(None, "By default outputs/export.")
    format: Literal["gguf", "ollama"] = setting("gguf", "gguf, or ollama for a Modelfile beside it.")
    quantization: str = setting("f16", "f16, bf16, or a type of llama-quantize, such as q8_0 or q4_k_m.")
    llama_cpp: str | None = setting(None, "llama.cpp's source folder. By default $LLAMA_CPP, or ./llama.cpp.")
    system_prompt: str | None = setting(None, 'Text. By default the one of training; "" for none.')
    system_prompt_file: str | None = setting(None, "A file that holds the system prompt.")
    chat_template_kwargs: dict | None = setting(None, "Arguments for the template, over those of training.")
    check: bool = setting(True, "Compare the server with transformers, where it is installed.")
    prompt: list[str] | None = setting(None, "Prompts of your own for that.")
    tools: list[str] | None = setting(None, "Tools of your own for those prompts: FILE.py, FILE.py:NAME or FILE.json.")
    max_new_tokens: int = setting(32, "The longest answer that is compared.", "positive")
    model_revision: str | None = setting(None, "A branch, tag or commit on the hub.")
    trust_remote_code: bool = setting(False, "Run the code that comes with the model.")


def _export(options: ExportArguments) -> None:
    args = instantiate(InferenceArguments, vars(options) | {"use_cpu": True, "dtype": "float32"})
    model = SavedModel(options.model_name_or_path, args, instantiate(AskArguments, vars(options) | {"tools": None}))
    if model.source.head is not LM_HEAD:
        raise Refusal(f"{model.name} is a reward model, which these servers don't run. Use `recipes merge`.")
    if model.record.uses_images:
        raise Refusal(
            f"{model.name} was trained on images, and this export would not see them. `recipes merge` gives a folder "
            "for a server that uses the model's own processor, such as vLLM or `transformers serve`."
        )
    if model.source.has_towers:
        notice("the vision tower is not exported, so the result takes only text")
    llama_cpp, kind = LlamaCpp(options.llama_cpp), options.quantization.lower()
    if not re.fullmatch(r"b?f16|f32|[it]?q\d\w*|mxfp4\w*", kind):
        raise Refusal(f"--quantization {options.quantization} is unknown. Give f16, or one such as q8_0 or q4_k_m.")
    quantizer = llama_cpp.program("llama-quantize")
    if not quantizer and kind not in _SIXTEEN_BITS:
        raise Refusal(f"--quantization {kind} needs llama.cpp's llama-quantize on the PATH; {_GET_PROGRAMS}.")
    export = _Export(model, options, llama_cpp)  # what its template can't do is refused here
    inputs = [options.system_prompt_file] if options.system_prompt_file else []
    files = WrittenFiles(Path(options.output_dir or "outputs/export").expanduser(), inputs)
    staging = files.private.resolve() / "export"
    with locked(staging.with_suffix(".lock"), files.folder), full_disk_explained("the export", files.folder):
        end_leftovers(staging)
        with scratch(staging):
            made = export.made_in(staging, kind, quantizer)
            files.move_in(made)
    paths = [shlex.quote(str(files.folder / name)) for name in made]
    serve = f"llama-server --model {paths[0]}"
    if options.format == "ollama":
        serve = f"ollama create {export.name} --file {paths[1]} && ollama run {export.name}"
    say(f"Wrote {' and '.join(paths)}. To serve it:\n  {serve}")


class _Export:
    def __init__(self, model: SavedModel, options: ExportArguments, llama_cpp: LlamaCpp) -> None:
        self.model, self.options, self.llama_cpp = model, options, llama_cpp
        self.name = re.sub(r"[^a-z0-9]+", "-", Path(model.source.name).name.lower()).strip("-") or "model"
        # A server adds BOS itself or never, whatever the template writes.
        bos = [model.tokenizer.bos_token_id]
        starts = model.tokenizer.encode("a")[:1], model.prompt_ids([new_turn("user", "a")])[:1]
        self.start_ids = bos if starts == (bos, bos) else []
        self.tools = load_tools(options.tools).schemas
        if self.tools and model.trained_as != "chat":
            raise Refusal(f"{model.name} was not trained on chats, so it can't be shown tools. Leave --tools out.")
        self.needs_tools = bool(self.tools) or (model.record.uses_tools and model.trained_as == "chat")
        self.template = jinja_template(model, self.needs_tools)
        self.context = context_size(model, options.prompt or [])
        if options.format == "ollama":
            self._modelfile("")
        server = "ollama" if options.format == "ollama" else "llama-server"
        self.server = llama_cpp.program(server) if options.check else None
        if options.check and not self.server:
            notice(f"{server} is not on the PATH, so the export is NOT checked; {_GET_PROGRAMS}")
        if model.system_prompt:
            say("The system prompt goes into the export, for requests that have none.")

    def made_in(self, staging: Path, kind: str, quantizer: str | None) -> dict[str, Path]:
        """The files by their names, the GGUF first."""
        precision = kind if kind in _SIXTEEN_BITS else "f16"
        gguf = staging / f"{self.name}-{precision}.gguf"
        source = staging / self.name
        self._save(source)
        say("Converting with llama.cpp")
        converter = (self.llama_cpp.python, self.llama_cpp.folder / CONVERTER)
        run_program([*converter, source, "--outtype", precision, "--outfile", gguf], staging, HF_HUB_OFFLINE="1")
        shutil.rmtree(source)
        if self.model.tokenizer.encode("a")[0] == self.model.tokenizer.bos_token_id and not self.start_ids:
            # The converter goes by the tokenizer, and this template writes no BOS. Only "" reads as false there.
            setter = self.llama_cpp.folder / "gguf-py" / "gguf" / "scripts" / "gguf_set_metadata.py"
            run_program([self.llama_cpp.python, setter, gguf, "tokenizer.ggml.add_bos_token", "", "--force"], staging)
        cases = expected_cases(self.model, self.options.prompt or []) if self.server else []
        if self.server and self.needs_tools:
            cases += expected_tool_cases(self.model, self.options.prompt or [], self.tools)
        self.model.release()  # to make room for the server
        made = self._checked(gguf, cases, is_quantized=False)
        if quantizer and kind != precision:
            quantized = staging / f"{self.name}-{kind}.gguf"
            run_program([quantizer, gguf, quantized, kind.upper()], staging)
            made = self._checked(quantized, cases, is_quantized=True)
        return made

    def _modelfile(self, gguf_name: str) -> str:
        return modelfile(self.model, gguf_name, bool(self.start_ids), self.context, self.needs_tools)

    def _save(self, folder: Path) -> None:
        model = self.model
        if model.source.adapter:
            say(f"Merged. {write_merged(model.source, folder, as_trained(model.source), RECORD_FILES)}")
        else:
            save_standalone(model.model, model.tokenizer, model.source, folder, RECORD_FILES)
        # transformers no longer saves SentencePiece's file, without which such a tokenizer is converted inexactly.
        model.source.copy_file("tokenizer.model", folder)
        (folder / "chat_template.jinja").write_text(self.template, encoding="utf-8")
        end = stop_tokens(model.tokenizer)[0] if model.trained_as == "chat" else model.tokenizer.eos_token
        with edited(folder / "tokenizer_config.json") as config:
            config |= {"chat_template": self.template, "eos_token": end, "add_bos_token": bool(self.start_ids)}
        self._show_added_tokens(folder)

    def _show_added_tokens(self, folder: Path) -> None:
        """llama-server leaves special tokens out of its answers. Only those that frame a chat are to be."""
        tokenizer = self.model.tokenizer
        framing = {tokenizer.bos_token, tokenizer.pad_token, tokenizer.unk_token, *stop_tokens(tokenizer)}
        with edited(folder / "tokenizer.json") as backend, edited(folder / "tokenizer_config.json") as config:
            tokens = [*backend.get("added_tokens", ()), *config["added_tokens_decoder"].values()]
            shown = {token["content"] for token in tokens if token["content"] not in self.template} - framing
            for token in tokens:
                token["special"] &= token["content"] not in shown
            config["additional_special_tokens"] = [
                t for t in config.get("additional_special_tokens", ()) if t not in shown
            ]

    def _checked(self, gguf: Path, cases: list[Case], is_quantized: bool) -> dict[str, Path]:
        model, made = self.model, {gguf.name: gguf}
        if self.options.format == "ollama":
            made["Modelfile"] = gguf.with_name("Modelfile")
            made["Modelfile"].write_bytes(self._modelfile(gguf.name).encode())
        if not self.server:
            return made
        if self.options.format == "ollama":
            serving = servers.ollama(self.server, made["Modelfile"], self.start_ids)
        else:
            end = end_token_ids(model.tokenizer)[0] if model.trained_as == "chat" else model.tokenizer.eos_token_id
            serving = servers.llama_server(self.server, gguf, end, self.context)
        with serving as ask:
            check(ask, cases, model, f"{gguf.name} in {Path(self.server).name}", is_quantized)
        return made


_EXAMPLE = "export outputs/sft --format ollama --quantization q8_0 --llama_cpp llama.cpp"
COMMAND = Command("export MODEL", __doc__, _EXAMPLE, (ExportArguments,), _export)
main = COMMAND.main

if __name__ == "__main__":
    main()
