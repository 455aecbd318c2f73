"""The figures that the study printed."""

# Power at a matched false-positive rate: (noise, n) -> (BIC, ROBIN)
POWER = {
    ("gaussian", 50): (0.655, 0.559),
    ("gaussian", 200): (0.730, 0.712),
    ("gaussian", 1000): (0.721, 0.719),
    ("t3", 50): (0.679, 0.163),
    ("t3", 200): (0.694, 0.564),
    ("t3", 1000): (0.647, 0.580),
    ("lognormal", 50): (0.606, 0.240),
    ("lognormal", 200): (0.656, 0.550),
    ("lognormal", 1000): (0.628, 0.598),
}

# Statistic over threshold on IndPenSim: assay -> (BIC, ROBIN)
SNR = {
    "P": (1.60, 1.99),
    "P_offline": (1.61, 2.02),
    "X_offline": (2.13, 3.23),
    "PAA_offline": (1.22, 6.20),
    "NH3_offline": (1.26, 4.31),
    "Viscosity_offline": (1.92, 2.78),
}
BIC_THRESHOLD = 8.6  # at n = 100, from 4,000 nulls
