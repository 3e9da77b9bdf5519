"""One Markdown file about trainctl on a GPU, for whoever has one to attach to a report."""
