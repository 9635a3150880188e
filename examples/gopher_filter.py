"""Keep the documents that pass Gopher's quality rules, as datatrove implements them.

pip install datatrove spacy regex
shardmill build corpus/ --transform examples/gopher_filter.py:keep_good --out out/clean
"""

from datatrove.data import Document
from datatrove.pipeline.filters import GopherQualityFilter

# Each worker imports this file once.
RULES = GopherQualityFilter(min_doc_words=50)


def keep_good(record: dict) -> dict | None:
    # The answer is True, or a tuple of False and the rule that failed.
    return record if RULES.filter(Document(record["text"], id="")) is True else None
