# A generator and a discriminator, each with its own optimizer.
_target_: trainctl.tasks.GAN
