"""One adapter for each framework, and what starts and ends them.

The modules that belong to no one framework:

    the run         session (`init`, `shutdown`), startup (by the variable), children, endings, hints,
                    greenlets; misspellings and unrecorded say why it is not as the user expects
    loading         registry lists the built-in adapters, plugins finds those of other packages, and
                    imports calls back once the program has imported a framework
    built-in ones   base; driving, where the framework runs the loop; stages/ for pipelines; trainers/
    other packages  public (`otel_ml.Adapter`), and hooking, which runs its hooks
"""
