from autosplit.loaders.contract.cost import Cost


def test_the_sums_of_a_cost():
    cost = Cost(weights=1, cache=20, persistent=300, temporary=4000, margin=50000)
    assert (cost.total, cost.working, cost.between_passes) == (54321, 54300, 50321)


def test_two_models_share_only_their_temporary_memory():
    main, draft = Cost(100, 200, 300, 400, 500), Cost(1, 2, 3, 4, 5)
    assert main.together_with(draft) == draft.together_with(main) == Cost(101, 202, 303, 400, 505)
