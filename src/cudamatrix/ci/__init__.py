"""Support for CI: start a project, find changed images, split them into jobs, and watch for new releases."""
