"""Write files safely, so that nothing is lost to a killed process, a second job, or a command that overwrites."""
