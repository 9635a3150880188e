"""From a tokenizer's name to exact ids: freeze it, choose an engine, encode."""
