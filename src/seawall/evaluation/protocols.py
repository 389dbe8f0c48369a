from seawall.evaluation.search import Search
PROTOCOLS = {"seawall": lambda c, e: Search(c, e).run()}
