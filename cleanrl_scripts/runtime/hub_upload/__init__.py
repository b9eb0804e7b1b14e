"""--upload-model: uploads a finished run to the Hugging Face Hub."""
