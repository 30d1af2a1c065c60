"""What a safe clock allows for, from sky130's transistors. `docs/fo4.spice` gives these delays under ngspice 39."""

# An inverter's FO4 in picoseconds: typical at 1.8 V and 25 C, then at 1.62 V and 100 C, and then slow silicon too.
_TYPICAL, _HOT_AND_LOW, _SLOW_TOO = 80.5, 97.1, 152.8

VOLTAGE_AND_TEMPERATURE = round(_HOT_AND_LOW / _TYPICAL, 1)
WITH_PROCESS = round(_SLOW_TOO / _TYPICAL, 1)
