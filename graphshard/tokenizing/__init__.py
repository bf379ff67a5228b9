"""From text and chats to token ids, by the files of a Hugging Face tokenizer."""
