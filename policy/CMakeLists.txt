kvtier_library(kvtier_policy SOURCES lru_policy.cc policy.cc PUBLIC kvtier_base)
