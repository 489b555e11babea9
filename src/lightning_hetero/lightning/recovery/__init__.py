"""Keeps a Trainer's fit going when ranks are lost, join or leave."""
