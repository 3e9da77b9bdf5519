# The next token, from a recurrent model whose state carries over between steps.
_target_: trainctl.tasks.RecurrentLanguageModeling
