"""Typer commands, reports and the error boundary. Nothing else imports typer or rich."""
