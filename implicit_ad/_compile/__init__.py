"""How a program is traced, staged and compiled. No part of it is mathematics."""
