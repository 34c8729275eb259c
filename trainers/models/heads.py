"""The two kinds of model that can be trained: one that writes text, and one that gives a text a score."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Head:
    """A model's output layer, with the name that each library has for it."""

    description: str  # for messages
    auto_class_name: str  # the class of transformers that loads such a model
    task_type: str  # PEFT's name
    pipeline_tag: str  # the hub's name


LM_HEAD = Head("causal language model", "AutoModelForCausalLM", "CAUSAL_LM", "text-generation")
SCORE_HEAD = Head("sequence classifier", "AutoModelForSequenceClassification", "SEQ_CLS", "text-classification")
