# Learning from image-text pairs without labels: a weighted mix of named losses. Use it with model=vilt.
_target_: trainctl.tasks.Pretraining
objectives: # each is logged as loss_NAME; add a trainctl.tasks.Objective of your own by _target_
  itm: # tell true pairs from false ones
    _target_: trainctl.tasks.ImageTextMatching
    weight: 1.0 # 0 turns it off
    alignment: 0.1 # the weight, within it, of the transport distance between words and patches
  mlm: # recover masked tokens, with the image in view
    _target_: trainctl.tasks.MaskedLanguage
    weight: 1.0 # 0 turns it off
    probability: 0.15 # the share of tokens to recover
  mpp: # tell the mean colour of masked patches
    _target_: trainctl.tasks.MaskedPatchColor
    weight: 0.0 # 1 turns it on
    probability: 0.15 # the share of patches to predict
  mppd: # tell the final states that masked patches have when nothing is masked
    _target_: trainctl.tasks.MaskedPatchState
    weight: 0.0 # above 0 turns it on
    probability: 0.15 # the share of patches to predict
