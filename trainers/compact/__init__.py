"""The fast path: get the same losses and gradients as the unmodified trainer, while running fewer tokens.

A usual forward pass spends time on padding, and on tokens that several rows start with, such as the prompt of a
preference pair or a system message. In a causal model a token depends only on the tokens before it, so rows that start
with the same tokens have the same hidden states there. The fast path therefore runs each distinct prefix once:

    batch         flat row       1. Drop the padding and the repeated prefixes, and join the rest into one flat row.
    a b c d       a b c d x      2. Run the model's own layers on that row, where "x" attends only to "a b x".
    a b x .                      3. Copy the hidden states back into the shape of the batch.
                                 4. Run the LM head only at the positions that have a label.

The model takes and returns the same tensors as before, so the trainer and its loss need no change. A model gets the
fast path only if its config shows no obstacle, and if a trial gives the same outputs and gradients both ways.

Start reading at `trainers/speed.py`, which applies the fast path to a trainer and lists every patch that this takes.

Training and scoring:

    trainer.py        adds the fast path to a trainer's models, and switches it on for each step
    path.py           wraps one model's forward, and switches the fast path on and off
    inputs.py         tells which of a forward's inputs the fast path can handle
    layout.py         builds the flat row, and maps it back to the batch (steps 1 and 3)
    attention.py      computes attention over the flat row, and chooses the kernel for the device (step 2)
    blocks.py         is the attention kernel for a CPU
    head.py           is the LM head for a CPU (step 4). On a GPU, TRL's fused head does this.
    lora.py           computes a LoRA layer with less work than PEFT
    cpu_linear.py     computes float32 products with oneDNN on a CPU
    compiling.py      applies torch.compile to each decoder layer
    groups.py         keeps a prompt's answers in one micro-batch (GRPO, RLOO), and skips those without a gradient

Deciding whether a model gets the fast path:

    rule.py           is the one rule of the recipes and of `speed_up`. It needs no weights.
    support.py        finds the obstacles that show in the model's config and the training arguments
    unmodified.py     tells whether a head, forward, loss or attention function is still the library's own
    positions.py      counts a batch's token positions with and without the fast path
    trainer_batches.py   does that for a sample of the batches of a trainer that `speed_up` was given
    kernel_trial.py   compares the attention kernel and its gradients with PyTorch's, on random inputs
    trial.py          compares the loaded model's outputs and gradients with and without the fast path

Generation:

    decoding.py       runs a prompt once for all the answers that are sampled from it
    prefixes.py       runs a prefix once for all the different prompts that start with it
    shared_keys.py    is the attention of both, in which many rows read one copy of the keys
    prefix_groups.py  chooses the prefixes that are worth running once
    ended_rows.py     stops running the rows of a batch whose answers have ended
    trees.py          runs each token once when many short texts, such as labels, may follow a prompt
    float32_attention.py   keeps attention's memory linear in float32 on a GPU
"""
