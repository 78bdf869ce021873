"""Turns results and long text into what a model reads, within a budget of tokens."""
