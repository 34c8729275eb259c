"""Find, load, adapt and merge models and their tokenizers.

    source.py              `find_model`: what a folder or a hub id names, found out without loading any weights
    heads.py               the two kinds of output layer: an LM head, and a reward model's score head
    tokenizer.py           `load_tokenizer`: the tokenizer, with its chat template and its end and pad tokens
    endings.py             which tokens end an answer, according to the chat template
    loading.py             `load_model`: the weights, with any quantization and saved adapter
    adapters.py            LoRA: the config of a new adapter, loading a saved adapter, and merging one in memory
    new_tokens.py          the initial embeddings of tokens that a chat template adds
    untrained.py           the turn markers that a base model has in its vocabulary, but was never trained on
    sharing.py             one copy of a base model's weights, for several adapters
    generation_config.py   which of the model's own generation settings apply
    towers.py              the image and audio encoders of a multimodal model
    images.py              a vision-language model's processor, which turns images into tokens and pixel values
    image_files.py         opening an image file
    merging.py             `write_merged`: an adapter and its base, saved as one standalone model
    portable.py            transformers 4's names in a saved model's configs, for Ollama and llama.cpp

The rest of this text lists, in order, every change that this package makes to the libraries' objects while a model or
a tokenizer loads or generates. Each entry gives the function, the change and the reason. The patches of a trainer are
listed in `recipes/run/patches.py`, and those of the fast path in `trainers/speed.py`.

While a tokenizer loads (`load_tokenizer`, in tokenizer.py):

 1. `_use_processor_template` sets a multimodal model's `chat_template` to its processor's, which is the one that
    handles images. If a template takes text only as a list of parts, Jinja that converts strings is put before it.
 2. `_install_template` sets `chat_template` to the one that --chat_template names. It adds that template's turn markers
    as special tokens, so that each is a single token.
 3. `_set_end_and_pad_tokens` sets `eos_token` and `pad_token` from their flags. A tokenizer without a pad token gets
    its end token as one, because batches must be padded.
 4. Later, for rows with tools, `with_tool_support` (recipes/data/render/tools.py) sets `chat_template` and
    `response_template` on a copy of the tokenizer, so that the copy can show tools and parse calls.
 5. Later, for rows with images, `Processor` (images.py) loads the processor from a subclass without a video processor,
    which would need torchvision. It gives the processor the tokenizer's `chat_template`, left padding and
    `add_special_tokens=False`, because TRL tokenises a prompt twice and needs the same tokens both times.

While a model loads (`load_model`, in loading.py):

 6. `zero3_init_disabled` (trainers/runtime/sharding.py) unsets transformers' global DeepSpeed config for the time of a
    block. Under ZeRO-3 every new model would otherwise be sharded. Callers use it around a model on the meta device, a
    model with a saved adapter, a merge, and a reward model that scores answers.
 7. Such a reward model (recipes/scoring/reward_model.py) also loads with the environment variable
    FSDP_CPU_RAM_EFFICIENT_LOADING off, because only the main process would get its weights otherwise.
 8. `disable_4bit_repacking` sets `support_avx512bf16_for_cpu` to False on bitsandbytes' layers. On such a CPU an
    evaluation would repack their weights for a kernel that has no backward pass.
 9. `reset_spare_rows` (new_tokens.py) overwrites the unused embedding and LM head rows that new tokens take, because
    pretraining has left those rows with very low logits. If there are too few rows, `load_model` resizes the matrices.
10. `_untie_head` gives a tied LM head its own weight for LoRA under FSDP, where accelerate would tie it again and fail
    inside PEFT's wrappers. `mark_untied` (adapters.py) then clears `tie_word_embeddings` and `all_tied_weights_keys`.
11. `load_model` sets the config's `pad_token_id` to the tokenizer's. A score head finds a row's last token by it.
12. `_prepare_generation_config` replaces `generation_config` with a saved adapter's own, which PEFT would ignore. It
    adds the chat template's end tokens to `eos_token_id`, so that answers stop there, and sets `pad_token_id`.
13. `_remove_contradictory_settings` unsets the generation settings that transformers would refuse to save.
14. `with_saved_adapter` (adapters.py) adds a saved adapter. For a model with another kind of head, it changes
    `task_type`, `modules_to_save` and `trainable_token_indices` in a copy of the adapter's config. If the shapes have
    changed, it clears `inference_mode` there, and copies the saved weights into a new adapter. Step 9 is then repeated,
    since an adapter may bring complete embedding matrices.
15. Without --use_peft, `merge_adapter` (adapters.py) merges that adapter, and all weights are made trainable. If the LM
    head or the embeddings are adapted, the head first gets its own weight, so that merging one doesn't change the
    other. A head that differs from the embeddings afterwards is marked as untied, so that loading keeps it.
16. `_freeze_towers` turns off the gradients of a multimodal model's encoders, so that they stay as they are.

After a model has loaded:

17. `lora_config` and `add_trainable_tokens` (adapters.py) set three fields of a new adapter's config: `exclude_modules`
    to skip
    frozen encoders, `revision` to pin the base model, and `trainable_token_indices` to train the new tokens.
18. `expose_head_bias` (loading.py) gives PEFT's wrapper of the LM head a `bias`, because TRL's fused head reads it.
19. `make_trainer` (recipes/distill.py) shrinks a teacher's embeddings to the student's size, since their probabilities
    are compared id by id.
20. `SequenceScorer` (trainers/scoring.py), `RewardsMixin` for its reference (trainers/on_policy.py) and
    `KTORecipeTrainer` (trainers/kto.py) call TRL's `add_fused_lm_head` on a model, which then returns the tokens'
    log-probabilities without holding all logits. `RewardsMixin` also applies `disable_dropout`, as TRL would.
21. `encode_images_once` (trainers/image_features.py) wraps `get_image_features` of a model with a frozen image encoder,
    so that an image isn't encoded again for each answer.
22. `gather_head_after_backbone` (trainers/runtime/sharding.py) adds a forward hook under FSDP. TRL reads the LM head's
    weight without calling the head, so FSDP wouldn't gather that weight.
23. `keep_freed_memory` (trainers/runtime/memory.py) raises glibc's mmap and trim thresholds for the whole process when
    the fast path starts on a CPU. The kernel would otherwise zero the memory for the activations again at each step.
    `load_model` starts the watcher of trainers/runtime/spinning.py, which also lasts for the whole process.

    A model that is loaded only to answer (recipes/inference/local.py) gets three more changes. Its task's end tokens
    are added to `eos_token_id`. `use_fast_decoding_forwards` (trainers/compact/lora.py) gives its LoRA layers a forward
    with fewer calls. In float32 on a GPU, `avoid_quadratic_attention` (trainers/compact/float32_attention.py) switches
    its `_attn_implementation`.

While a model generates (`generate_ids` in trainers/generation.py, and TRL's sampling). These are undone afterwards:

24. `generate_ids` puts the model into eval mode, so that dropout is off.
25. `only_generation_fields` (generation_config.py) unsets the fields of `generation_config` that choose the next token,
    because the command's own settings decide that, and `generate` would fall back on the model's.
26. `preserve_random_state` (trainers/runtime/processes.py) saves and restores the global random states around
    `generate_ids` and each evaluation, so that neither changes the course of training.
27. `shared_prompts` (trainers/compact/decoding.py) hooks the backbone, so that rows with the same prompt run it once.
    Where they also share its keys and values, it switches the config's `_attn_implementation`, and gives LoRA
    layers a `forward` that is faster for a few rows. In float32 on a CPU, `faster_linear_layers`
    (trainers/compact/cpu_linear.py) gives linear layers a `forward` that uses oneDNN.
28. `Prefix` (trainers/compact/prefixes.py) hooks the backbone and switches `_attn_implementation`, so that a prefix
    which many prompts share runs once. `TokenTrees` (trainers/compact/trees.py) does the same to score labels. These
    modules register their attention functions with transformers' `AttentionInterface`, and those stay registered.
29. `ended_rows_dropped` (trainers/compact/decoding.py) hooks the model, so that rows whose answer has ended aren't run.
"""
