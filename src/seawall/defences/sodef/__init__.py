"""Neural ODE heads: SODEF (Kang et al., 2021), and the ODE-net and TisODE that it is compared with."""
