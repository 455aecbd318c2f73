"""The wave guard as array functions: has a shock hit some cells of a geo experiment?"""
