"""Deduplicate: of equal or nearly equal documents, keep the first.

sign.py turns documents into rows that match where their texts do. link.py turns matching rows into edges, and
follows those to each group's first document, in the rounds of rounds.py. drop.py marks all the others.
The rows wait in storage (runs.py), and a task holds only one range of their keys.
"""
