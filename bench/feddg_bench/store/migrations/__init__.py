"""Turning what earlier releases stored into today's shapes, as it is read. Nothing else knows of them."""
