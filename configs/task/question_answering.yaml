# Answering a question about an image, as a choice among listed answers. Use it with data=questions.
_target_: trainctl.tasks.QuestionAnswering
train_metrics: false # compute the accuracy on training batches too
