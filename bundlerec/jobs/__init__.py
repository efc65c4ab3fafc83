"""The verbs that join training, evaluation and reporting into a whole job."""
