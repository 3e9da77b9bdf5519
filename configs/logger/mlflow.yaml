# MLflow, in a local database or on a server. If that does not answer, training goes on and the upload is retried.
_target_: trainctl.loggers.MLflowLogger
tracking_uri: null # such as http://HOST:5000; null is MLFLOW_TRACKING_URI, or else mlflow.db in the project's folder
experiment: null # null is MLFLOW_EXPERIMENT_NAME, or else the job's name
name: null # the run's name there; null follows the run's folder
timeout: 1min # how long the end of the run waits for the upload
