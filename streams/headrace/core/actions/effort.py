"""What a review's work costs, in steps that take about equally long. Time is never measured."""

POD_EFFORT = 1
JOB_EFFORT = 3
VICTIM_EFFORT = 10
TURN_EFFORT = 10
SEAT_EFFORT = 25
VERDICT_EFFORT = 40
LIFT_EFFORT = 60
SEARCH_EFFORT = 100
# Of every search, and of the ranking that follows a success, for each queue.
QUEUE_EFFORT = 4
PODS_GLANCED_PER_EFFORT = 5
PODS_RANKED_PER_EFFORT = 100
