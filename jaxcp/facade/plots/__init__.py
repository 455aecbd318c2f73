"""Figures of the reports. Matplotlib loads only when one is drawn."""
