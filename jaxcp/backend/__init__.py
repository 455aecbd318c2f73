"""How things run: batching, the choice of schedule, devices and tracing.

This is the one package that knows the hardware and JAX's internals. Retuning it changes no seeded result.
"""
