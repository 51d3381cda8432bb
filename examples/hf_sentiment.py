"""A Hugging Face pipeline that classifies single texts and then a stream. It knows nothing of otel-ml.

Give it a model's name or folder. With none it makes a small untrained BERT, and downloads nothing.
"""

import sys
from collections import Counter

from transformers import BertConfig, BertForSequenceClassification, BertTokenizer, pipeline

REVIEWS = ["a good film", "a bad film", "a very very good film", "not a good film"]


def untrained():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(REVIEWS).split()))]
    config = BertConfig(vocab_size=len(words), hidden_size=48, num_hidden_layers=2, intermediate_size=96)
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    return {"model": BertForSequenceClassification(config).eval(), "tokenizer": tokenizer}


classify = pipeline("text-classification", **({"model": sys.argv[1]} if sys.argv[1:] else untrained()))

print("one at a time:", Counter(classify(review)[0]["label"] for review in REVIEWS * 5))
stream = (review for review in REVIEWS * 16)
print("in batches:", Counter(result["label"] for result in classify(stream, batch_size=8)))
