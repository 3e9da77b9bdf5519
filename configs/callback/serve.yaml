# A web page that answers with the current weights while the model trains. It needs the `deploy` extra.
_target_: trainctl.serving.Serve
host: 127.0.0.1 # another address needs a password, in the environment variable TRAINCTL_PASSWORD
port: null # null is 7860, and 0 lets the system choose; if it is taken, the next free one is used
share: false # also open a public link through Gradio's servers, which needs the password too
require_password: true # false lets anyone in who reaches the address or the link
time_fraction: 0.2 # the largest share of the run's time that requests may take, up to 0.9
max_queue: 16 # requests that may wait; more are turned away
max_upload_mb: 20 # the largest file
max_new_tokens: 256 # the longest reply of a language model
