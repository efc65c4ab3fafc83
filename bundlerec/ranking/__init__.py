"""The four stages of every answer: retrieve, score the candidates, re-rank, apply rules."""
