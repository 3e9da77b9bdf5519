# Learn from the predictions of a trained classifier, besides the labels.
_target_: trainctl.algorithms.Distillation
teacher: ??? # a run, whose best checkpoint is taken, or one checkpoint
temperature: 2.0 # divides the logits of both; higher gives the less likely classes more of a say
weight: 0.9 # the teacher's share of the loss; the labels have the rest
trust_teacher: false # let the teacher's config name any code, as --trust does
