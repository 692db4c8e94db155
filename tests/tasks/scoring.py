from rlmenv import REPLAction, REPLObservation


def score(task, answer):
    """The reward for ending the task with this answer."""
    rubric = task.rubric()
    rubric.set_task_info(task.as_task(None).info())
    rubric.set_expected(task.expected_answer)
    return rubric(REPLAction(), REPLObservation(done=True, metadata={"final_answer": str(answer)}))
