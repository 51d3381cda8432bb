"""Real pipelines around tiny random models, made with no download."""

import time
from functools import cache

import torch
import transformers
from transformers import BertConfig, BertTokenizer, Pipeline

transformers.logging.set_verbosity_error()

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film"]
TEXTS = ["a good film", "a bad film", "good", "bad", "a film"]
MODELS = {
    "text-classification": "BertForSequenceClassification",
    "zero-shot-classification": "BertForSequenceClassification",
    "token-classification": "BertForTokenClassification",
    "text-generation": "BertLMHeadModel",
}


@cache
def parts(task="text-classification"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    labels = {"label2id": {"other": 0, "entailment": 1}, "id2label": {0: "other", 1: "entailment"}}
    config = BertConfig(vocab_size=len(WORDS), is_decoder=task == "text-generation", **sizes, **labels)
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
    return {"model": getattr(transformers, MODELS[task])(config).eval(), "tokenizer": tokenizer}


def pipeline(task="text-classification"):
    return transformers.pipeline(task, device="cpu", **parts(task))


class Texts(torch.utils.data.Dataset):
    def __init__(self, texts=TEXTS):
        self.texts = texts

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return self.texts[index]


class Own(Pipeline):
    """It sleeps in the stage named `slow`, and refuses an empty text."""

    slow = None

    def _sanitize_parameters(self):
        return {}, {}, {}

    def preprocess(self, text):
        if not text:
            raise KeyError("theirs")
        time.sleep(0.3 * (self.slow == "preprocess"))
        return self.tokenizer(text, return_tensors="pt")

    def _forward(self, inputs):
        time.sleep(0.3 * (self.slow == "forward"))
        return self.model(**inputs)

    def postprocess(self, outputs):
        time.sleep(0.3 * (self.slow == "postprocess"))
        return outputs["logits"].tolist()
