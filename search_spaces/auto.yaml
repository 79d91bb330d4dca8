# A search that needs only data and a budget. With neither method nor candidates, the candidates
# are chosen from the data and the hardware; --dry-run lists them.
#   slutune sweep auto --set data.path=PATH --set search.minutes=N
name: auto
data:
  path: sample
search:
  minutes: 10
