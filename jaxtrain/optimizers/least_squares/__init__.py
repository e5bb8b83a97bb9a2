"""Levenberg-Marquardt: the loss as residuals, the linear solve, and the step."""
